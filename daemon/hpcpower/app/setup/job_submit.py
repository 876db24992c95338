"""Chaining hpcpower after a site's job_submit.lua."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hpcpower.app.config import Config
from hpcpower.app.setup.lines import insert_lines, remove_lines
from hpcpower.domain.errors import InputError
from hpcpower.store.folder import StateFolder

BEGIN = "-- hpcpower setup added these lines"
END = "-- end of hpcpower's lines"
# For a site that has none. Without the functions, slurmctld would not start once hpcpower.lua had gone.
EMPTY_SCRIPT = """\
function slurm_job_submit(job_desc, part_list, submit_uid)
    return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    return slurm.SUCCESS
end

-- Written by hpcpower setup, whose --undo deletes this file unless it has been changed.
"""

_BLOCK = re.compile(f"^{BEGIN}.*?^{END}", re.MULTILINE | re.DOTALL)
_TEXT = re.compile(
    r"""(?P<comment>\A\#[^\n]*|--\[(?P<a>=*)\[.*?\](?P=a)\]|--[^\n]*)
    |\[(?P<b>=*)\[.*?\](?P=b)\]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""",
    re.DOTALL | re.VERBOSE,
)
_NESTING = {"function": 1, "do": 1, "if": 1, "repeat": 1, "end": -1, "until": -1}
_STRING = r"""\s*(?:\[=*\[(.*?)\]=*\]|"(.*?)"|'(.*?)')"""


class Places(NamedTuple):
    script: Path = Path("/usr/share/hpcpower/hpcpower.lua")
    module_folder: Path = Path("/usr/lib/hpcpower")
    socket: Path = Path("/run/hpcpower/submit.sock")
    policy: Path = Path("/var/lib/hpcpower/plugin.policy")

    @property
    def module(self) -> Path:
        return self.module_folder / "hpcpower_shim.so"


def places_for(config: Config, prefix: Path) -> Places:
    installed = (prefix / "share/hpcpower/hpcpower.lua", prefix / "lib/hpcpower")
    return Places(*installed, config.submit_socket, StateFolder(config.state_dir).policy)


def chained_places(script: str) -> Places | None:
    """What a script chains, whoever wrote the lines; None if it does not."""
    code = _TEXT.sub(lambda found: " " if found["comment"] else found[0], script)
    call = re.search(r"hpcpower\s*\.\s*chain\s*\(?\s*(\{.*?\})?", code, re.DOTALL)
    if call is None:
        return None
    loaded = ("".join(found) for found in re.findall(rf"dofile\s*[,(]{_STRING}", code))
    given = {key: "".join(text) for key, *text in re.findall(rf"(\w+)\s*={_STRING}", call[1] or "")}
    given["script"] = next((path for path in loaded if path.endswith("hpcpower.lua")), str(Places().script))
    return Places(**{key: Path(text) for key, text in given.items() if key in Places._fields})


def chain(script: str, places: Places, path: Path) -> str:
    """Lines that are there already are kept, with the settings that the site has added to them."""
    if chained_places(script) == places or chained_places(unchain(script)):
        return script
    script, lines = unchain(script), _lines(places)
    at = _closing_return(script)
    if at is None:
        return insert_lines(script, len(script), lines)
    line_start = script.rfind("\n", 0, at) + 1
    if script[line_start:at].strip() or re.search(r"""[({"']""", _code(script)[at:]):
        number = script.count("\n", 0, at) + 1
        raise InputError(
            f"{path}, line {number}: hpcpower's lines must run after the site's functions are defined, but before "
            "this `return`; make it a plain `return slurm.SUCCESS` on a line of its own"
        )
    return insert_lines(script, line_start, lines)


def unchain(script: str) -> str:
    found = _BLOCK.search(script)
    return remove_lines(script, *found.span()) if found else script


def _lines(places: Places) -> list[str]:
    quoted: Mapping[str, str] = {key: json.dumps(str(at), ensure_ascii=False) for key, at in places._asdict().items()}
    moved = [key for key in Places._fields if key != "script" and getattr(places, key) != getattr(Places(), key)]
    settings = "{" + ", ".join(f"{key} = {quoted[key]}" for key in moved) + "}" if moved else "()"
    return [
        BEGIN,
        f"local ok, hpcpower = pcall(dofile, {quoted['script']})",
        f"if ok then hpcpower.chain{settings} end",
        END,
    ]


def _code(script: str) -> str:
    """Comments become spaces and strings become quotes, so that every position stays."""
    return _TEXT.sub(lambda found: (" " if found["comment"] else '"') * len(found[0]), script)


def _closing_return(script: str) -> int | None:
    """Lua allows nothing after a `return` at the top level."""
    depth = 0
    for word in re.finditer(r"[A-Za-z_]\w*", _code(script)):
        if word[0] == "return" and depth == 0:
            return word.start()
        depth += _NESTING.get(word[0], 0)
    return None
