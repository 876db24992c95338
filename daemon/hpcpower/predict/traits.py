"""What is derived from a request alone: its terms, and the groups of similar jobs that it belongs to."""

import re
from functools import lru_cache
from typing import NamedTuple

from hpcpower.domain.job import Request
from hpcpower.learning.forest import Array
from hpcpower.learning.linear import slots

GroupKey = tuple[object, ...]

MAX_NAME_PARTS = 14
FEW_CPUS = 4
BATCH_S, SESSION_S = 120, 1800
# From the most particular to the most general.
GROUPS = (
    "array siblings",
    "same batch",
    "same session",
    "same name",
    "similar name",
    "same user and size",
    "same user",
    "same size",
    "same kind of node",
)
SIBLINGS, BATCH, SESSION, SAME_NAME, SIMILAR_NAME, USER_AND_SIZE, USER, SIZE, NODE_KIND = range(len(GROUPS))
NUMBERS = ("nodes", "cpus", "cpus per node", "gpus per node", "memory per node", "time limit", "exclusive")

_NAME_PART = re.compile(r"([^\W\d_]+)(\d{0,9})\d*|(\d{1,9})\d*")


class Traits(NamedTuple):
    numbers: tuple[float, ...]  # as NUMBERS, with -1 for what was not asked
    terms: dict[str, float]  # 1 for a word or a field's value; for `name#word`, the number that follows the word
    marks: tuple[str, ...]  # the same as plain tokens, for telling how alike two jobs are
    slots: Array  # and hashed, for the linear model
    groups: tuple[GroupKey, ...]  # all but those that depend on the submit time


@lru_cache(maxsize=4096)
def traits(request: Request) -> Traits:
    user, account, partition, qos, name, nodes, cpus, gpus, mem_mb, limit_s, exclusive, script = request
    marks = [f"user={user}", f"account={account}", f"partition={partition}", f"qos={qos}"]
    marks += [f"script={token}" for token in script]
    terms = dict.fromkeys(marks, 1.0)
    words = []
    word, position = "", 0
    for letters, suffix, alone in _NAME_PART.findall(name.lower())[:MAX_NAME_PARTS]:
        if letters:
            word, position = letters, 0
            words.append(word)
            marks.append(mark := "name=" + word)
            terms[mark] = 1.0
        if digits := suffix or alone:
            slot = f"name#{word}.{position}"
            position += 1
            terms[slot] = float(digits)
            marks.append(f"{slot}={digits}")
    node_cpus, node_gpus = cpus / nodes if cpus else -1, gpus / nodes
    marks += (f"nodes={nodes}", f"cpus={node_cpus}", f"gpus={node_gpus}", f"time limit={limit_s}")
    size = (partition, nodes, cpus, gpus, exclusive)
    return Traits(
        (nodes, cpus or -1, node_cpus, node_gpus, mem_mb / nodes if mem_mb else -1, limit_s or -1, exclusive),
        terms,
        tuple(marks),
        slots(marks, f"{user} {words[0] if words else ''}"),
        (
            (SAME_NAME, user, name, size, mem_mb, limit_s),
            (SIMILAR_NAME, user, partition, node_gpus, *words),
            (USER_AND_SIZE, user, size, limit_s),
            # A user's one-core jobs say little about their whole-node ones.
            (USER, user, node_gpus > 0, exclusive or node_cpus > FEW_CPUS),
            (SIZE, size),
            (NODE_KIND, partition, node_gpus),
        ),
    )


def group_keys(request: Request, submit_s: float) -> tuple[GroupKey, ...]:
    """One key for each of GROUPS."""
    groups = traits(request).groups
    return (
        (SIBLINGS, int(submit_s), groups[0]),
        (BATCH, int(submit_s) // BATCH_S, groups[2]),
        (SESSION, int(submit_s) // SESSION_S, groups[2]),
        *groups,
    )
