"""What the two package formats are made from."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
REPO = HERE.parent
# The bundled libraries are built for the version that runs this.
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


class Release(NamedTuple):
    version: str
    revision: int
    maintainer: str
    quick: bool
    output: Path


class Package(NamedTuple):
    name: str
    summary: str
    description: str
    tree: Path
    own_folders: Sequence[str]
    units: Sequence[Path] = ()
    bundled: Sequence[str] = ()  # a line for each Python library

    @property
    def script(self) -> str:
        """Shell functions for the steps of an installation; empty if it needs none."""
        own = HERE / "scripts" / f"{self.name}.sh"
        return own.read_text() + (HERE / "scripts" / "common.sh").read_text() if own.exists() else ""

    @property
    def copyright(self) -> str:
        text = "Copyright: the hpcpower contributors\nLicense: Apache-2.0\n"
        if self.bundled:
            text += "\nThese libraries are included, each with its own terms in its .dist-info folder:\n\n"
        return text + "".join(f"  {line}\n" for line in self.bundled)

    def copy_to(self, root: Path, unit_folder: str) -> None:
        shutil.copytree(self.tree, root, symlinks=True, copy_function=os.link)
        for unit in self.units:
            put(root / unit_folder / unit.name, unit.read_bytes())


def put(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(argv, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout
