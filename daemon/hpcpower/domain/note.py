"""The prediction as it stands in a job's comment, among whatever else is written there."""

import re
import secrets
from typing import NamedTuple

from hpcpower.domain.prediction import Basis, Prediction

_NOTE = re.compile(r"hpcpower\[min=\d{1,9}W avg=(\d{1,9})W [\w= ]{1,80} id=([0-9a-f]{16})\]")


class Note(NamedTuple):
    token: str
    avg_node_w: int


def new_token() -> str:
    return secrets.token_hex(8)


def write_note(prediction: Prediction, token: str) -> str:
    guess = " guess" if prediction.basis is Basis.GUESS else ""
    return (
        f"hpcpower[min={prediction.min_node_w:.0f}W avg={prediction.avg_node_w:.0f}W "
        f"max={prediction.max_node_w:.0f}W upper={prediction.upper_node_w:.0f}W{guess} id={token}]"
    )


def read_note(comment: str) -> Note | None:
    found = _NOTE.search(comment)
    return Note(found[2], int(found[1])) if found else None


def with_note(comment: str, note: str) -> str:
    """Replaces our earlier note, or else adds this one at the end."""
    if found := _NOTE.search(comment):
        return comment[: found.start()] + note + comment[found.end() :]
    return f"{comment} {note}" if comment else note
