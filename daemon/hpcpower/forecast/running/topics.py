"""The paper's models for a queued job: ten similar past jobs by topic (TPC), ranked by learnt field weights (PROB)."""

import zlib
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from hpcpower.domain.job import Request
from hpcpower.forecast.running.tracks import Track
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled, thinned
from hpcpower.predict.traits import traits

CANDIDATES = 10
TOPICS = 32
WORDS = 4096  # a request's marks are hashed, so that a model file holds no user's text
MAX_REQUESTS = 5000
FITTED_REQUESTS, FITTED_JOBS = 1000, 500
WARPED_POINTS = 16
# A candidate succeeded if its warped curve is this close, as a share of the job's watts, and its length is too.
CLOSE_POWER, CLOSE_LENGTH = 0.1, 0.25


def _words(request: Request) -> list[int]:
    return [zlib.crc32(mark.encode(errors="replace")) % WORDS for mark in traits(request).marks]


def _same_fields(request: Request, others: Sequence[Track]) -> Array:
    return np.array([[a == b for a, b in zip(request, other.job.request, strict=True)] for other in others], float)


def warped_distance(first: Array, second: Array) -> Array:
    """Dynamic time warping of each row of `first` with that row of `second`, for each point of `first`."""
    cost = np.full((first.shape[1] + 1, second.shape[1] + 1, len(first)), np.inf)
    cost[0, 0] = 0
    for i, j in np.ndindex(first.shape[1], second.shape[1]):
        cheapest = np.minimum(np.minimum(cost[i, j + 1], cost[i + 1, j]), cost[i, j])
        cost[i + 1, j + 1] = np.abs(first[:, i] - second[:, j]) + cheapest
    return np.asarray(cost[-1, -1] / first.shape[1])


class _Index:
    """Finished requests as unit vectors of topics. Without topics all look alike, and the newest are chosen."""

    def __init__(self, topics: Array | None) -> None:
        self.topics = topics
        self.vectors = np.zeros((MAX_REQUESTS, TOPICS), np.float32)
        self.places: dict[Request, int] = {}

    def vector(self, request: Request) -> Array:
        shares = np.full(TOPICS, 1 / TOPICS)
        if (place := self.places.get(request)) is not None:
            return np.asarray(self.vectors[place])
        if self.topics is not None:
            likely = self.topics[:, _words(request)]
            for _ in range(8):
                shares = shares * (likely @ (1 / (shares @ likely))) + 1 / TOPICS
        return np.asarray(shares / np.linalg.norm(shares))


class Topics:
    def __init__(self) -> None:
        self._finished: OrderedDict[Request, tuple[int, deque[Track]]] = OrderedDict()
        self._by_place: list[deque[Track]] = []
        self._newness = np.zeros(MAX_REQUESTS)
        self._count = 0
        self._topics: Array | None = None
        self._index = _Index(None)
        self._field_weights = np.zeros(len(Request._fields))

    def remember(self, track: Track) -> None:
        request, index = track.job.request, self._current_index()
        if request not in self._finished:
            place, vector = len(self._finished), index.vector(request)
            if place == MAX_REQUESTS:
                oldest, (place, _) = self._finished.popitem(last=False)
                del index.places[oldest]
            self._finished[request] = place, deque(maxlen=CANDIDATES + 1)
            self._by_place[place : place + 1] = [self._finished[request][1]]
            index.vectors[place], index.places[request] = vector, place
        self._finished.move_to_end(request)
        place, tracks = self._finished[request]
        tracks.appendleft(track)
        self._count += 1
        self._newness[place] = self._count

    def _current_index(self) -> _Index:
        if self._index.topics is not (topics := self._topics):
            self._index = self._indexed(topics)
        return self._index

    def _indexed(self, topics: Array | None) -> _Index:
        index = _Index(topics)
        for request, (place, _) in self._finished.items():
            index.vectors[place], index.places[request] = index.vector(request), place
        return index

    def similar(self, request: Request, *, ranked: bool = False) -> list[Track]:
        """The most similar first, and among equals the newest; if `ranked`, the likeliest to succeed first."""
        found = self._nearest(self._current_index(), request, CANDIDATES)
        if ranked and found:
            order = np.argsort(-(_same_fields(request, found) @ self._field_weights), kind="stable")
            return [found[place] for place in order]
        return found

    def _nearest(self, index: _Index, request: Request, count: int) -> list[Track]:
        size = len(self._by_place)
        unlike = -(index.vectors[:size] @ index.vector(request).astype(np.float32)).round(5).astype(float)
        unlike -= 1e-6 * self._newness[:size] / (self._count + 1)
        places = np.argpartition(unlike, count)[:count] if size > count else np.arange(size)
        return list(islice((t for place in places[unlike[places].argsort()] for t in self._by_place[place]), count))

    def fit(self, *, fields: bool) -> dict[str, Array]:
        from sklearn.decomposition import LatentDirichletAllocation

        requests = list(self._finished)
        if not requests:
            return {}
        chosen = thinned(np.arange(len(requests)), FITTED_REQUESTS)
        counts = np.array([np.bincount(_words(requests[each]), minlength=WORDS) for each in chosen], np.float32)
        weights = LatentDirichletAllocation(TOPICS, max_iter=5, random_state=0).fit(counts).components_
        topics = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        return {"topics": topics, "fields": self._fit_fields(self._indexed(topics)) if fields else self._field_weights}

    def _fit_fields(self, index: _Index) -> Array:
        """The log odds of success that a match in each field adds."""
        from sklearn.linear_model import LogisticRegression

        jobs = [track for tracks in self._by_place for track in tracks]
        pairs = [
            (jobs[each], other)
            for each in thinned(np.arange(len(jobs)), FITTED_JOBS)
            for other in self._nearest(index, jobs[each].job.request, CANDIDATES + 1)
            if other is not jobs[each]
        ]
        if not pairs:
            return self._field_weights
        first, second = (np.array([_resampled(pair[side]) for pair in pairs]) for side in (0, 1))
        lengths = np.array([(len(job.values), len(other.values)) for job, other in pairs])
        success = warped_distance(first, second) <= CLOSE_POWER * first.mean(axis=1)
        success &= np.ptp(lengths, axis=1) <= np.maximum(CLOSE_LENGTH * lengths[:, 0], 1)
        if success.all() or not success.any():
            return self._field_weights
        same = np.vstack([_same_fields(job.job.request, [other]) for job, other in pairs])
        return np.asarray(LogisticRegression().fit(same - same.mean(axis=0), success).coef_[0])

    def install(self, arrays: Mapping[str, Array]) -> None:
        self._topics, self._field_weights = arrays["topics"], arrays["fields"]


def _resampled(track: Track) -> Array:
    values = filled(np.array([track.values]))[0]
    return np.asarray(values[np.linspace(0, len(values) - 1, WARPED_POINTS).round().astype(int)])
