"""Which runs of one cluster had their nodes alone, as far as an accounting dump shows.

Slurm charges a job the whole energy of its nodes. An overlap proves sharing; no overlap proves nothing unless the
dump holds every job of that time, or the run left no room for another.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.errors import InputError
from hpcpower.formats.slurm_fields import expand_nodes

ALONE = ""
SHARED = "shared a node"
UNSEEN = "may have shared a node with jobs missing from the dump (if none are missing, give --all-jobs)"
EDGE = "may have shared a node at a time for which the dump does not place every job"
UNPLACED = "no NodeList to show that it had its nodes alone"
REPEAT = "repeats an earlier row"
_VERDICTS = (ALONE, SHARED, UNSEEN, EDGE, UNPLACED, REPEAT)

STILL_RUNNING_S = 2**62
# Rejected submissions use up job ids too, so a full dump has gaps.
MIN_ID_DENSITY = 0.8
# It takes this much for the largest allocation in a partial dump to pass for a whole node.
MIN_USERS = 3
MIN_NODE_CPUS = 16
MAX_SHARED_WHOLE_NODES = 0.05
MAX_CLUSTER_NODES = 1_000_000
_MAX_KEPT_NAMES = 2_000_000

Mask = NDArray[np.bool_]


class _Expansions(dict[str, tuple[str, ...]]):
    """The names in each node list. A few bytes can name a whole machine, so the bound is on names, not on lists."""

    def __init__(self) -> None:
        self._interned: dict[str, str] = {}
        self._kept = 0

    def __missing__(self, node_list: str) -> tuple[str, ...]:
        try:
            names = tuple({self._interned.setdefault(name, name) for name in expand_nodes(node_list)})
        except ValueError:
            names = ()
        if len(self._interned) > MAX_CLUSTER_NODES:
            raise InputError(f"The jobs of one cluster name over {MAX_CLUSTER_NODES:,} nodes. Check their node lists.")
        if self._kept > _MAX_KEPT_NAMES:
            self.clear()
            self._kept = 0
        self._kept += len(names) + 16  # an entry takes about the room of 16 names
        self[node_list] = names
        return names


class Occupancy:
    """Nine numbers a run, and each distinct node list once."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._node_lists: dict[str, int] = {"": 0}
        self._partitions: dict[str, int] = {}
        self._users: set[str] = set()

    def add(
        self,
        identity: int,
        id_number: int,
        times_s: tuple[int, int, int],
        node_list: str,
        owner: tuple[str, str],
        cpus_per_node: int,
        exclusive: bool,
    ) -> None:
        """`times_s`: submit, start and end, all equal if it never started. `owner`: user and partition."""
        nodes = self._node_lists.setdefault(node_list, len(self._node_lists))
        partition = self._partitions.setdefault(owner[1], len(self._partitions))
        self._numbers.extend((identity, id_number, *times_s, nodes, partition, cpus_per_node, exclusive))
        if len(self._users) < MIN_USERS:
            self._users.add(owner[0])

    def verdicts(self, all_jobs: bool, since_s: int | None = None) -> list[str]:
        """One for each run added. `since_s`, where it is known, says that the dump reaches from then until now."""
        table = np.frombuffer(self._numbers, dtype=np.int64).reshape(-1, 9)
        identity, id_number, submit_s, start_s, end_s, nodes, partition, cpus, exclusive = table.T
        # A run that is both running and ended, in dumps laid end to end, counts as ended.
        order = np.lexsort((end_s, identity, start_s))
        repeat = np.zeros(len(table), dtype=bool)
        repeat[order[1:]] = identity[order[1:]] == identity[order[:-1]]
        ran = (end_s > start_s) & ~repeat
        shared, placed = self._overlaps(order[ran[order]], start_s, end_s, nodes)

        complete = all_jobs or self._is_complete(id_number[~repeat], submit_s[~repeat])
        whole = _whole_nodes(partition, cpus, ran, shared)
        if since_s is not None:
            inside, whole = start_s >= since_s, np.zeros_like(whole)
        else:
            inside = (start_s >= end_s[ran].min(initial=STILL_RUNNING_S)) & (end_s <= submit_s.max())
        inside &= ~_meets(start_s, end_s, ran & ~placed)
        if complete:
            doubt = np.where(inside | whole, 0, _VERDICTS.index(EDGE))
        else:
            sure = whole & (cpus >= MIN_NODE_CPUS) & (len(self._users) >= MIN_USERS)
            doubt = np.where(sure, 0, _VERDICTS.index(UNSEEN))
        cases = {REPEAT: repeat, SHARED: shared, ALONE: exclusive > 0, UNPLACED: ~placed}
        codes = np.select(list(cases.values()), [_VERDICTS.index(verdict) for verdict in cases], doubt)
        return [_VERDICTS[code] for code in codes.tolist()]

    def _overlaps(
        self, by_start: NDArray[np.intp], start_s: NDArray[np.int64], end_s: NDArray[np.int64], nodes: NDArray[np.int64]
    ) -> tuple[Mask, Mask]:
        """Each node remembers the run that holds it longest; any other run on it now has overlapped that one."""
        node_lists = list(self._node_lists)
        shared, placed = bytearray(len(nodes)), bytearray(len(nodes))
        holders: dict[str, tuple[int, int]] = {}
        free, names = (0, 0), _Expansions()
        for chunk in np.array_split(by_start, len(by_start) // 65536 + 1):
            columns = (chunk.tolist(), start_s[chunk].tolist(), end_s[chunk].tolist(), nodes[chunk].tolist())
            for run, start, end, index in zip(*columns, strict=True):
                hosts, this = names[node_lists[index]], (end, run)
                placed[run] = bool(hosts)
                for host in hosts:
                    until_s, holder = holders.get(host, free)
                    if until_s > start:
                        shared[run] = shared[holder] = True
                    if end > until_s:
                        holders[host] = this
        return np.frombuffer(shared, dtype=bool), np.frombuffer(placed, dtype=bool)

    def _is_complete(self, id_numbers: NDArray[np.int64], submit_s: NDArray[np.int64]) -> bool:
        """Slurm numbers jobs in order, so other people's leave gaps. One user's burst of submissions leaves none."""
        if not len(id_numbers) or (len(self._users) < 2 and np.ptp(submit_s) < 86400):
            return False
        # The outer tenths hold stragglers from before the dump's period.
        low, high = np.quantile(id_numbers, 0.1, method="lower"), np.quantile(id_numbers, 0.9, method="higher")
        return bool(
            high > low and ((id_numbers >= low) & (id_numbers <= high)).sum() >= MIN_ID_DENSITY * (high - low + 1)
        )


def _meets(start_s: NDArray[np.int64], end_s: NDArray[np.int64], others: Mask) -> Mask:
    """Whether each run overlaps in time with any of `others`."""
    begun = np.searchsorted(np.sort(start_s[others]), end_s, side="left")
    over = np.searchsorted(np.sort(end_s[others]), start_s, side="right")
    return begun > over


def _whole_nodes(partition: NDArray[np.int64], cpus: NDArray[np.int64], ran: Mask, shared: Mask) -> Mask:
    """The runs with their partition's most CPUs per node, unless runs of that size are seen to share."""
    most = np.zeros(partition.max() + 1, dtype=np.int64)
    np.maximum.at(most, partition[ran], cpus[ran])
    widest = ran & (cpus > 0) & (cpus == most[partition])
    fits_two = np.bincount(partition, widest & shared) > MAX_SHARED_WHOLE_NODES * np.bincount(partition, widest)
    whole: Mask = widest & ~fits_two[partition]
    return whole
