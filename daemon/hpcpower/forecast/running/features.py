"""What the trees and the network are told about a running job."""

from typing import NamedTuple

import numpy as np

from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.matching import Matches
from hpcpower.forecast.running.tracks import NOISE
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled

HISTORY = 48
LAGS = 24
POINTED_LAGS = 12
MEDIANS_OF = (3, 5, 9, 17, HISTORY)
EXTREMES_OF = (6, HISTORY)
JUMP = 0.05  # a share of the job's watts
NOISE_SHARE = 0.03  # a smaller change is likely to be undone
PLATEAU, DRIFT = 0.04, 0.01  # shares too
LEVEL_RATIO = 1.25


class Features(NamedTuple):
    """A row for each job. All are shares of its last value, so that one model serves cool jobs and hot ones."""

    rows: Array
    levels: Array  # that the job might move to, as changes
    paths: Array  # (jobs, leads, 4): the changes that matching proposes
    last_w: Array


def features(batch: Batch, past: Array, matches: Matches, peers_w: Array) -> Features:
    last_w = batch.last_w[:, None]
    changes = filled(past) / last_w - 1
    medians = [np.sort(changes[:, -steps:], axis=1)[:, steps // 2] for steps in MEDIANS_OF]
    extremes = [pick(changes[:, -steps:], axis=1) for steps in EXTREMES_OF for pick in (np.min, np.max)]
    summary = np.column_stack(medians + extremes)
    moves = np.abs(np.diff(changes, axis=1))[:, ::-1]
    rough = moves.cumsum(axis=1)[:, [2, 11, -1]] / [3, 12, HISTORY - 1]
    jumps = moves > JUMP
    calm_steps = np.where(jumps.any(axis=1), jumps.argmax(axis=1), HISTORY)
    proposed = (matches.kin.change_w, matches.own.change_w, matches.latest.change_w, matches.usual_w)
    paths = np.stack(proposed, axis=2) / last_w[:, None]
    peers = peers_w / last_w
    shares = np.hstack([changes[:, -1 - LAGS : -1], summary, rough, peers, paths.reshape(len(past), -1)])
    counts = np.column_stack([batch.steps, calm_steps])
    distances = np.column_stack([matches.kin.distance, matches.own.distance, matches.latest.distance])
    rows = np.column_stack(
        [
            np.arcsinh(shares / 0.03) / 2,
            np.log1p(counts) / 3,
            np.log(distances + NOISE) / 2 + 1.5,
            np.isnan(past[:, -6:]).mean(axis=1),
            [track.twin for track in batch.tracks],
            np.log(batch.last_w),
        ]
    )
    levels = np.hstack([changes[:, -1 - POINTED_LAGS :], peers[:, :1], summary])
    return Features(rows.astype(np.float32), levels.astype(np.float32), paths.astype(np.float32), batch.last_w)


def returns(shown: Features) -> Array:
    """Levels that a job may go back to: its peers', its own medians, the middle of its plateau; and a drift."""
    own = shown.levels[:, : POINTED_LAGS + 1]
    peers, of_3, of_5, of_9, of_17 = shown.levels[:, POINTED_LAGS + 1 : POINTED_LAGS + 6].T
    plateau = np.mean(own, axis=1, where=np.abs(own) < PLATEAU)
    small = np.clip([of_5, of_17], -NOISE_SHARE, NOISE_SHARE)
    return np.column_stack([peers, np.maximum(peers, 0), of_3, of_9, *small, plateau, np.full(len(own), DRIFT)])


def states(shown: Features) -> Array:
    """Two ways to tell a job's states apart, as small whole numbers: by its watts, and by its last move."""
    before = shown.levels[:, POINTED_LAGS - 1]
    return np.column_stack([np.log(shown.last_w) // np.log(LEVEL_RATIO), 1 + np.sign(before) * (np.abs(before) > JUMP)])
