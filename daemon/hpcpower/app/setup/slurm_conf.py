"""Editing slurm.conf and the files that it includes.

A comment records each addition. Undoing needs nothing else, so it works on a copy and keeps the site's later edits.
"""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcpower.app.setup.lines import insert_lines, remove_lines
from hpcpower.app.setup.plan import read_text
from hpcpower.domain.errors import InputError

MARK = "# hpcpower setup added"
PARTITION = "PartitionName"
_MARKED = re.compile(rf"^{MARK} (\w+)=(\S+)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(\S+)", re.MULTILINE | re.IGNORECASE)
_CONTINUED = r"\\[ \t]*\r?\n"


class _Value(NamedTuple):
    path: Path
    key_at: int
    start: int
    end: int
    text: str


def _uncommented(text: str) -> str:
    """Keeps every position."""
    return re.sub(r"(?<!\\)#[^\r\n]*", lambda found: " " * len(found[0]), text)


def _name(item: str) -> str:
    return re.sub(_CONTINUED, "", item).partition(":")[0].removeprefix("job_submit/").lower()


class SlurmConf:
    def __init__(self, path: Path, cluster: str) -> None:
        self.path, self._cluster = path, cluster
        self.texts: dict[Path, str] = {}
        self._load(path, ())

    def item(self, key: str, name: str) -> str | None:
        """From a list such as Licenses: `watts:900` for `watts`."""
        found = self._item(key, name)
        return re.sub(_CONTINUED, "", found.text) if found else None

    def has_partition(self, name: str) -> bool:
        return any(value.text == name for value in self._values(PARTITION, self.path))

    def added(self) -> list[tuple[str, str]]:
        """The key and name of each of our additions."""
        return [(found[1], found[2]) for text in self.texts.values() for found in _MARKED.finditer(text)]

    def put_item(self, key: str, item: str) -> None:
        if found := self._item(key, _name(item)):
            self._replace(found.path, found.start, found.end, item)
            return
        mark = f"{MARK} {key}={item.partition(':')[0]}"
        if value := self._last(key):
            self._replace(value.path, value.end, value.end, f",{item}" if value.text else item)
            self._append(mark)
        else:
            self._append(mark, f"{key}={item}")

    def add_partition(self, name: str, settings: str) -> None:
        self._append(f"{MARK} {PARTITION}={name}", f"{PARTITION}={name} {settings}")

    def take_out(self, key: str, name: str, *, keep: bool = False) -> None:
        """With `keep` the addition becomes the site's own."""
        if key == PARTITION and not keep:
            self._remove_partition(name)
        elif not keep:
            self._remove_item(key, name)
        for path, text in self.texts.items():
            if mark := next((each for each in _MARKED.finditer(text) if each.groups() == (key, name)), None):
                self.texts[path] = remove_lines(text, *mark.span())

    def _remove_partition(self, name: str) -> None:
        if value := next((each for each in self._values(PARTITION, self.path) if each.text == name), None):
            text = self.texts[value.path]
            rest = re.compile(rf"(?:{_CONTINUED}|[^\r\n])*").match(_uncommented(text), value.end)
            self.texts[value.path] = remove_lines(text, value.key_at, rest.end() if rest else value.end)

    def _remove_item(self, key: str, name: str) -> None:
        value, item = self._last(key), self._item(key, name)
        if not (value and item):
            return
        text = self.texts[value.path]
        if item.start > value.start:
            self._replace(item.path, item.start - 1, item.end, "")
        elif item.end < value.end:
            self._replace(item.path, item.start, item.end + 1, "")
        elif text[value.start - 1] == '"':
            self._replace(item.path, item.start, item.end, "")
        elif (text[: value.key_at].rpartition("\n")[2] + text[value.end :].partition("\n")[0]).strip():
            self._replace(item.path, value.key_at, value.end, "")
        else:
            self.texts[value.path] = remove_lines(text, value.key_at, value.end)

    def _item(self, key: str, name: str) -> _Value | None:
        value = self._last(key)
        for found in re.finditer(r"[^,;]+", value.text if value else ""):
            if value and _name(found[0]) == name.lower():
                return value._replace(start=value.start + found.start(), end=value.start + found.end(), text=found[0])
        return None

    def _last(self, key: str) -> _Value | None:
        """Of a key given twice, Slurm takes the later."""
        return next(reversed(list(self._values(key, self.path))), None)

    def _values(self, key: str, path: Path) -> Iterator[_Value]:
        text = _uncommented(self.texts[path])
        setting = re.compile(rf'(?<!\S){key}[ \t]*=[ \t]*(?:"([^"]*)"|((?:{_CONTINUED}(?=\S)|\S)+))', re.IGNORECASE)
        for found in sorted([*setting.finditer(text), *_INCLUDE.finditer(text)], key=re.Match.start):
            if found.re is setting:
                group = 2 if found[1] is None else 1
                yield _Value(path, found.start(), *found.span(group), found[group])
            else:
                for included in self._included(found[1]):
                    yield from self._values(key, included)

    def _load(self, path: Path, within: tuple[Path, ...]) -> None:
        text = read_text(path)
        if text is None:
            raise InputError(f"{path} is missing; run this on the host of slurmctld")
        if path in within:
            raise InputError(f"{path} includes itself")
        self.texts[path] = text
        for found in _INCLUDE.finditer(_uncommented(text)):
            for included in self._included(found[1]):
                self._load(included, (*within, path))

    def _included(self, name: str) -> list[Path]:
        path = self.path.parent / name.replace("%c", self._cluster)
        matches = sorted(glob.glob(str(path))) if "*" in name else [path]  # noqa: PTH207
        return [Path(each).resolve() for each in matches]

    def _replace(self, path: Path, start: int, end: int, new: str) -> None:
        self.texts[path] = self.texts[path][:start] + new + self.texts[path][end:]

    def _append(self, *lines: str) -> None:
        text = self.texts[self.path]
        self.texts[self.path] = insert_lines(text, len(text), lines)
