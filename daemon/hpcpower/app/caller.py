"""Who is asking."""

import getpass
import os
from typing import NamedTuple

from hpcpower.domain.errors import DeniedError


class Caller(NamedTuple):
    name: str
    admin: bool

    def require_admin(self) -> None:
        if not self.admin:
            raise DeniedError(f"this needs an administrator, which {self.name} is not")


def local_caller() -> Caller:
    """Whoever can open the store or the admin socket is an administrator; sudo's caller is named for the audit."""
    name = getpass.getuser()
    return Caller(f"{os.environ['SUDO_USER']} (as {name})" if "SUDO_USER" in os.environ else name, admin=True)
