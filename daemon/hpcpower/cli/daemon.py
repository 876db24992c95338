"""Asking the daemon, or the store when no daemon owns it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcpower.cli.common import Function, config_option, current_config, json_option, remembered

if TYPE_CHECKING:
    from google.protobuf.message import Message


def store_options(function: Function) -> Function:
    state_dir = remembered("--state-dir", type=click.Path(path_type=Path), help="Work on this store.")
    return json_option(config_option(state_dir(function)))


def call(method: str, request: "Message") -> dict[str, Any]:
    from hpcpower.app.session import open_session

    with open_session(current_config()) as session:
        return session.call(method, request)


class Text(click.ParamType[str, str]):
    """The API's strings must be UTF-8, which a command line need not be."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return value.encode(errors="replace").decode()


TEXT = Text()
