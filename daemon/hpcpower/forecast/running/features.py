"""What the trees and the network are told about a running job."""

from typing import NamedTuple

import numpy as np

from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.matching import NOISE, Matches
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled

HISTORY = 48
LAGS = 24
POINTED_LAGS = 12
MEDIANS_OF = (3, 5, 9, 17, HISTORY)
EXTREMES_OF = (6, HISTORY)
JUMP = 0.05  # a share of the job's watts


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
