"""Adding whole lines to a site's file, so that taking them out again restores every byte."""

from collections.abc import Sequence


def insert_lines(text: str, at: int, lines: Sequence[str]) -> str:
    """`at` is the start of a line, or the end of the text."""
    newline = "\r\n" if "\r\n" in text else "\n"
    block = newline.join(lines)
    unfinished = at == len(text) and text and not text.endswith("\n")
    return text + newline + block if unfinished else text[:at] + block + newline + text[at:]


def remove_lines(text: str, start: int, end: int) -> str:
    """Removes the lines that this span touches."""
    before = text[: text.rfind("\n", 0, start) + 1]
    if (line_end := text.find("\n", end)) >= 0:
        return before + text[line_end + 1 :]
    return before.removesuffix("\n").removesuffix("\r")
