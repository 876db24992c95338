"""Writes the man pages and shell completions of the click commands, from the libraries that are being packaged."""

import gzip
import inspect
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete
from package import put

from hpcpower.cli.main import main as hpcpowerctl
from hpcpower.service.main import main as hpcpowerd

COMPLETIONS = {
    BashComplete: "bash-completion/completions/{}",
    FishComplete: "fish/vendor_completions.d/{}.fish",
    ZshComplete: "zsh/vendor-completions/_{}",
}
FILES = {
    "/etc/hpcpower/hpcpower.toml": "The configuration.",
    "/var/lib/hpcpower": "Job history, models and the budget.",
    "/run/hpcpower": "The sockets.",
    "/usr/share/doc/hpcpower": "The manual; start with install.md.",
}


def roff(text: str) -> str:
    lines = inspect.cleandoc(text).replace("\b\n", "").replace("\\", r"\e").replace("-", r"\-").splitlines()
    ascii_lines = ("".join(c if c.isascii() else rf"\[u{ord(c):04X}]" for c in line) for line in lines)
    return "\n".join(rf"\&{line}" if line else ".PP" for line in ascii_lines)


def described(ctx: click.Context) -> Iterator[str]:
    command = ctx.command
    yield roff(command.help or "")
    for param in command.params:
        if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
            yield f".TP\n\\fB{roff(record[0])}\\fR\n{roff(record[1])}"
    if isinstance(command, click.Group):
        if ctx.parent is None:
            yield ".SH COMMANDS"
        for name in command.list_commands(ctx):
            if (child := command.get_command(ctx, name)) and not child.hidden:
                inner = click.Context(child, ctx, name)
                yield f".SS {roff(' '.join([inner.command_path, *child.collect_usage_pieces(inner)]))}"
                yield from described(inner)


def page(command: click.Command, name: str, section: int, purpose: str, version: str) -> Iterator[str]:
    ctx = click.Context(command, info_name=name)
    yield f'.TH {name.upper()} {section} {time.strftime("%Y-%m-%d")} "hpcpower {version}"\n.ad l'
    yield f".SH NAME\n{name} \\- {purpose}"
    yield f".SH SYNOPSIS\n.B {name}\n{roff(' '.join(command.collect_usage_pieces(ctx)))}\n.SH DESCRIPTION"
    yield from described(ctx)
    yield f".SH EXIT STATUS\n{roff(command.epilog or '')}\n.SH FILES"
    yield from (f".TP\n.I {path}\n{text}" for path, text in FILES.items())
    yield ".SH SEE ALSO\n.BR hpcpowerctl (1),\n.BR hpcpowerd (8),\n.BR hpcpower\\-collector (8)\n"


def main(share: Path, version: str) -> None:
    for command, name, section, purpose in (
        (hpcpowerctl, "hpcpowerctl", 1, "predict the power of batch jobs, and manage a power budget"),
        (hpcpowerd, "hpcpowerd", 8, "the job power prediction and power budget daemon"),
    ):
        text = "\n".join(page(command, name, section, purpose, version))
        put(share / f"man/man{section}/{name}.{section}.gz", gzip.compress(text.encode(), mtime=0))
        for shell, path in COMPLETIONS.items():
            put(share / path.format(name), shell(command, {}, name, f"_{name.upper()}_COMPLETE").source())


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3])
