"""What followed the stretches of past curves that look most like a job's last few steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcpower.forecast.running.peers import KIN
from hpcpower.forecast.running.tracks import NOISE, Track, kin_windows
from hpcpower.learning.forest import Array

COMPARED = 8
SHIFT = 4  # steps by which a run may be ahead of its kin, or behind
# Distances are shares of the job's watts. A shift has a price, so that on a plateau the same age wins.
SHIFT_PRICE = 0.002
FAR = 1.0
SHARPNESS = 4
_RECENCY = (0.8 ** np.arange(COMPARED)[::-1]).astype(np.float32)
_PRICES = (SHIFT_PRICE * np.abs(np.arange(-SHIFT, SHIFT + 1))).astype(np.float32)


class Match(NamedTuple):
    change_w: Array  # (jobs, leads), from the last value
    distance: Array  # of the best match, from 0 to FAR


class Matches(NamedTuple):
    kin: Match
    own: Match  # with the job's own past, which finds a cycle
    latest: Match  # the closest of its kin, at the same age
    usual_w: Array  # (jobs, leads): the kin's median change at this age


def match(tracks: Sequence[Track], past: Array, leads: int) -> Matches:
    """`past` holds the tracks' recent values, NaN where unheard."""
    kin = kin_windows(tracks, KIN, COMPARED + SHIFT, leads + SHIFT)
    stretches = sliding_window_view(kin, COMPARED + leads, axis=2)
    own = sliding_window_view(past, COMPARED + leads, axis=1)[:, None]
    same_age = stretches[:, :, SHIFT]
    changes = np.sort(same_age[..., COMPARED:] - same_age[..., COMPARED - 1, None], axis=1)
    counts = np.count_nonzero(~np.isnan(changes), axis=1)[:, None]
    middle = np.take_along_axis(changes, np.concatenate([np.maximum(counts - 1, 0) // 2, counts // 2], axis=1), axis=1)
    return Matches(
        _blend(stretches, past, _PRICES),
        _blend(own, past, 0),
        _blend(same_age[:, :1, None], past, 0),
        _known(middle.mean(axis=1)),
    )


def _blend(stretches: Array, past: Array, prices: Array | float) -> Match:
    """`stretches` is (jobs, curves, shifts, COMPARED + leads). Each curve counts once, at its best shift."""
    gaps = np.abs(stretches[..., :COMPARED] - past[:, None, None, -COMPARED:])
    compared = (gaps == gaps).astype(np.float32) @ _RECENCY
    distance = np.fmax(gaps, 0) @ _RECENCY / np.maximum(compared * past[:, -1, None, None], 1e-6) + prices
    distance[np.isnan(stretches[..., COMPARED - 1] + stretches[..., COMPARED])] = FAR
    at = (np.arange(len(past))[:, None], np.arange(stretches.shape[1]), distance.argmin(axis=2))
    best, chosen = np.minimum(distance[at], FAR), stretches[at]
    changes = chosen[..., COMPARED:] - chosen[..., COMPARED - 1, None]
    weights = ((best < FAR) * (NOISE / (best + NOISE)) ** SHARPNESS)[..., None] * (changes == changes)
    return Match((weights * _known(changes)).sum(axis=1) / np.maximum(weights.sum(axis=1), 1e-20), best.min(axis=1))


def _known(values: Array) -> Array:
    return np.where(values == values, values, np.float32(0))
