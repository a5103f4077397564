"""Estimates the most promising configuration, again and again, until no other could be better."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, OffchipFullError
from ipusim.search.memory_bounds import memory_outlook
from ipusim.search.space import BATCH, Point, Space
from ipusim.search.time_bounds import Bounds, time_bounds
from ipusim.search.trial import Trial

#: What a model may refuse altogether, such as parts of a batch whose samples it mixes.
_FEATURES: tuple[Callable[[Space], Array | bool], ...] = (
    lambda space: space.micro_batches * space.replicas > 1,
    lambda space: space.ipus > 1,
    lambda space: space.ranks > 1,
    lambda space: space.part_batch > 1,
)


@dataclass(frozen=True)
class Goal:
    #: For configurations with such times, how good each is: more is better, and 0 is unacceptable.
    score: Callable[[Space, Bounds], Array]
    #: Scores within this factor count as equal.
    tolerance: float = 1.0
    #: A configuration is not tried if its fullest tile is likely to need more than this share.
    most_fill: float = np.inf
    #: Whether it is tried all the same, if a trial that fits gives hope that it does too.
    is_hopeful: bool = False
    #: What is unacceptable by its bounds is still tried, if it would be acceptable when so much quicker.
    leeway: float = 1.0


THROUGHPUT = Goal(lambda space, times: space.batch / times.run)


class Search:
    """`known` are earlier trials, which need not be of this space."""

    def __init__(self, space: Space, goal: Goal, known: Iterable[Trial] = ()) -> None:
        self.space, self._goal = space, goal
        self._seen: list[Trial] = []
        #: Those of this space, by their numbers in it.
        self.trials: dict[int, Trial] = {}
        self._scores: dict[int, float] = {}
        size = len(space)
        self._is_open, self._bounds = np.ones(size, bool), Bounds(*np.zeros((3, size)))
        self._fill, self._distance = np.zeros(size), np.full(size, np.inf)
        self._least_fill = np.full(size, np.inf)
        for trial in known:
            self.record(trial)

    def ranked(self) -> list[Trial]:
        """The trials that fit and are acceptable. The best is the preferred one of those within the tolerance."""
        top = max(self._scores.values(), default=0) / self._goal.tolerance
        order = sorted(
            self._scores, key=lambda number: (-min(self._scores[number], top), self.space.preference[number])
        )
        return [self.trials[number] for number in order]

    def nearest(self) -> Trial | None:
        """The trial with the emptiest fullest tile."""
        return min((each for each in self.trials.values() if each.figures), key=lambda each: each.fill, default=None)

    def run(self, estimate: Callable[[Point], Trial], most: int) -> list[Trial]:
        for _ in range(most):
            if not (numbers := self.proposals()):
                break
            self.record(estimate(self.space.point(numbers[0])))
        return self.ranked()

    def proposals(self, count: int = 1) -> list[int]:
        """The configuration to estimate next, if there is one, and after it some that may follow."""
        hopes, leeway = self._hopes(self._bounds), self._goal.leeway
        if leeway > 1:
            hopes = np.where(hopes > 0, hopes, self._hopes(Bounds(*(each / leeway for each in self._bounds))) / leeway)
        is_worthy, found = self._is_open & self._is_worthy(hopes), list[int]()
        while len(found) < count and is_worthy.any():
            found.append(number := self._chosen(hopes, is_worthy))
            is_worthy &= (self.space.ipus != self.space.ipus[number]) | (self.space.ranks != self.space.ranks[number])
        return found

    def record(self, trial: Trial) -> None:
        numbers = self.space.numbers_of(trial.point)
        self._is_open[numbers] = False
        for number in numbers[:1]:
            self.trials[number] = trial
            if trial.figures and trial.fits:
                times = Bounds(*np.array([trial.figures.times.run, trial.figures.times.latency, trial.figures.joules]))
                self._scores |= {number: score} if (score := self._score(times, number)) else {}
        self._learn(trial)

    def likeliest(self) -> int:
        """The configuration with the most room, whether or not it may fit."""
        return int(np.lexsort((self.space.preference, self._fill.round(2)))[0])

    def _score(self, times: Bounds, number: int) -> float:
        return float(self._hopes(Bounds(*(np.broadcast_to(each, len(self.space)) for each in times)))[number])

    def _hopes(self, bounds: Bounds) -> Array:
        with np.errstate(divide="ignore"):
            return self._goal.score(self.space, bounds)

    def _is_worthy(self, hopes: Array) -> Array:
        """Those that may be clearly better than the best, or as good and preferred."""
        may_fit = (self._fill <= self._goal.most_fill) | (self._goal.is_hopeful & (self._least_fill <= 1))
        is_worthy: Array = (hopes > 0) & may_fit
        if not self._scores:
            return is_worthy
        if self._goal.is_hopeful:
            is_worthy |= (hopes > 0) & self._next_batch()
        top, tolerance, ranks = max(self._scores.values()), self._goal.tolerance, self.space.preference
        best = min(ranks[number] for number, score in self._scores.items() if score >= top / tolerance)
        is_worthy &= (hopes > top * tolerance) | ((hopes >= top / tolerance) & (ranks < best))
        return is_worthy

    def _next_batch(self) -> Array:
        """The best configuration at its next larger batch. A planner that is short of room may well make that fit."""
        point, found = self.ranked()[0].point, np.zeros(len(self.space), bool)
        is_larger = self.space.is_like(point) & (self.space.batch > point[BATCH])
        found[is_larger] = self.space.batch[is_larger] == self.space.batch.min(where=is_larger, initial=np.inf)
        return found

    def _chosen(self, hopes: Array, is_worthy: Array) -> int:
        """The most promising of those that are likely to fit, or else the likeliest."""
        is_likely = is_worthy & (self._fill <= max(1, self._fill[is_worthy].min() * 1.01))
        (numbers,) = np.nonzero(is_likely & (hopes >= hopes[is_likely].max() / self._goal.tolerance))
        return int(numbers[np.argmin(self.space.preference[numbers])])

    def _learn(self, trial: Trial) -> None:
        if trial.figures or isinstance(trial.error, DoesNotFitError | OffchipFullError):
            outlook = memory_outlook(self.space, trial)
            self._is_open &= ~outlook.cannot_fit
            self._fill = np.where(outlook.distance < self._distance, outlook.fill, self._fill)
            if trial.fits:
                self._least_fill = np.minimum(outlook.least_fill, self._least_fill)
            self._distance = np.minimum(outlook.distance, self._distance)
        else:
            self._is_open &= ~self._refused_like(trial)
        if trial.figures:
            self._bounds = Bounds(*np.maximum(self._bounds, time_bounds(self.space, trial, self._seen)))
        self._seen.append(trial)

    def _refused_like(self, failed: Trial) -> Array:
        """Those that have all the features of a failed trial which no other has been seen to work with."""
        keys = (key for key in self.space.other_keys if key in self.space.varied)
        values = (
            functools.partial(Space.holds, name=key, test=functools.partial(operator.eq, failed.point.get(key)))
            for key in keys
        )
        features: list[Callable[[Space], Array | bool]] = [*_FEATURES, *values]
        own, working = Space(failed.point), [Space(trial.point) for trial in self._seen if trial.figures]
        found = [
            has(self.space) for has in features if np.any(has(own)) and not any(np.any(has(other)) for other in working)
        ]
        return np.array(functools.reduce(operator.and_, found) if found else False)
