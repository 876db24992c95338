"""Boosted trees over a node's recent levels, its rhythms, its analogues and its neighbours."""

from collections.abc import Mapping

import numpy as np

from hpcpower.forecast.load.cluster import CHANNELS, JOBS, RUNTIME
from hpcpower.forecast.load.examples import SCALE_STEPS, Examples, Moments
from hpcpower.forecast.load.settings import METRICS, LoadSettings
from hpcpower.learning.analogues import closest, lead_rows, middle, sequels
from hpcpower.learning.forest import Array
from hpcpower.learning.lead_trees import LeadTrees
from hpcpower.learning.windows import filled

WINDOW_STEPS = 288
MATCH_STEPS, MATCHES = 12, 9
# Timers fire by the hour and the day: each period, and how many of its rounds to look back on.
RHYTHMS = ((3600, 24), (7200, 7), (86400, 7))
NEIGHBOURS = 5
LEADS_PER_WINDOW = 6
# A jump from a flat line is huge in the line's own units, and a leaf that learnt it would wreck livelier rows.
LARGEST_CHANGE = 2.0
ROUNDS = 100
OPTIONS = {"max_depth": 7, "eta": 0.1, "min_child_weight": 100, "colsample_bynode": 0.4}


class Trees:
    def __init__(self, settings: LoadSettings) -> None:
        self._horizon, self._most = settings.horizon, settings.max_windows
        self._trees: dict[int, LeadTrees] = {}

    def fit(self, training: Examples, validation: Examples) -> None:
        for metric in np.flatnonzero(~np.isnan(training.change).all(axis=(0, 1))).tolist():
            held = self._table(validation, metric, self._most // 4)
            self._trees[metric] = LeadTrees.fit(
                *self._table(training, metric, self._most), held, rounds=ROUNDS, options=OPTIONS
            )

    def catch_up(self, everything: Examples) -> None:
        for metric, trees in self._trees.items():
            rounds = trees.boosters[0].num_boosted_rounds()
            table = self._table(everything, metric, self._most)
            self._trees[metric] = LeadTrees.fit(*table, rounds=rounds, options=OPTIONS)

    def predict(self, moments: Moments) -> Array:
        change = np.zeros((len(moments.origins), self._horizon, len(METRICS)), np.float32)
        for metric, trees in self._trees.items():
            change[:, :, metric] = trees.predict(features(moments, metric, self._horizon)).reshape(-1, self._horizon)
        return change

    def arrays(self, prefix: str) -> dict[str, Array]:
        return {k: v for n, trees in self._trees.items() for k, v in trees.arrays(f"{prefix}{n}.").items()}

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        fitted = [n for n in range(len(METRICS)) if f"{prefix}{n}.knots" in arrays]
        self._trees = {n: LeadTrees.from_arrays(arrays, f"{prefix}{n}.") for n in fitted}

    def _table(self, examples: Examples, metric: int, most: int) -> tuple[Array, Array]:
        """Windows are drawn the more often the more they move, since those make up the absolute error."""
        random = np.random.default_rng(0)
        scale = examples.moments.scale[:, metric]
        weights = (scale + 0.3 * scale.mean()) * ~np.isnan(examples.change[:, :, metric]).all(axis=1)
        drawn = np.sort(np.argsort(random.exponential(size=len(scale)) / (weights + 1e-30))[:most])
        rows, changes = [], []
        for part in np.array_split(drawn, len(drawn) // 4000 + 1):
            moments, change = examples.take(part)
            kept = random.random(len(part) * self._horizon) < LEADS_PER_WINDOW / self._horizon
            rows.append(features(moments, metric, self._horizon)[kept])
            changes.append(change[:, :, metric].reshape(-1, 1)[kept])
        return np.concatenate(rows), np.concatenate(changes).clip(-LARGEST_CHANGE, LARGEST_CHANGE)


def features(moments: Moments, metric: int, horizon: int) -> Array:
    cluster, origins = moments.cluster, moments.origins
    series = cluster.carried.channel(metric)

    def at(offsets: Array) -> Array:
        return moments.relative(series.at(origins, offsets), metric)

    window = np.nan_to_num(filled(at(np.arange(1 - WINDOW_STEPS, 1))))
    matches = closest(window, MATCH_STEPS, MATCHES, shortest_lag=3)
    followed = sequels(window, matches.lags, horizon)
    by_lead = [middle(followed), middle(followed[:3]), followed[0]]
    by_row = [matches.distances[:, 0], matches.distances[:, -1], matches.lags[:, 0]]
    for period_s, rounds in RHYTHMS:
        period = max(round(period_s / cluster.step_s), 1)
        # Lead 0 is the origin itself. A lead beyond one period looks back further, never at the future.
        leads = np.arange(horizon + 1)
        offsets = leads - period * (np.arange(rounds)[:, None] + np.maximum(-(-leads // period), 1))
        earlier = at(offsets.ravel()).reshape(-1, rounds, horizon + 1)
        usual = middle(earlier, 1)
        by_lead += [usual[:, 1:], usual[:, 1:] - usual[:, :1], middle(earlier[:, :3, 1:], 1), earlier[:, 0, 1:]]
        by_row.append(np.abs(at(np.arange(1 - SCALE_STEPS, 1) - period) - window[:, -SCALE_STEPS:]).mean(axis=1))
    return lead_rows(by_lead, [*by_row, *_levels(window), *_surroundings(moments, metric)])


def _levels(window: Array) -> list[Array]:
    recent, moved = window[:, -SCALE_STEPS:], np.abs(window[:, ::-1]) > 1
    return [
        *(window[:, -back] for back in (2, 3, 4, 6)),
        *(middle(window[:, -steps:], 1) for steps in (3, 6, 12, SCALE_STEPS, WINDOW_STEPS)),
        *(extreme(window[:, -steps:], axis=1) for steps in (12, SCALE_STEPS) for extreme in (np.min, np.max)),
        window[:, -24:].mean(axis=1),
        *(np.abs(recent[:, lag:] - recent[:, :-lag]).mean(axis=1) for lag in (1, 6)),
        np.abs(np.diff(window[:, -7:])).mean(axis=1),
        np.where(moved.any(axis=1), moved.argmax(axis=1), WINDOW_STEPS),
    ]


def _surroundings(moments: Moments, metric: int) -> list[Array]:
    cluster, origins, last, scale, _ = moments
    node, step = np.divmod(origins, cluster.steps)
    others, kinds = cluster.graph.neighbours(node, cluster.time_s(origins), NEIGHBOURS)
    beside = np.where(kinds > 0, cluster.carried.values[others * cluster.steps + step[:, None], metric], np.nan)
    own = cluster.carried.past(origins, 24)
    moves = [(each - last) / scale for each in (own[:, -2], middle(own, 1))]
    return [
        middle(moments.relative(beside, metric), 1),
        *last.T,
        *(move[:, other] for move in moves for other in range(len(CHANNELS)) if other not in (metric, RUNTIME)),
        last[:, JOBS] - own[:, -4, JOBS],
    ]
