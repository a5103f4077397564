"""Runs the search of `tune`, here or on Ray actors, and says why if nothing will do."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, Error, OffchipFullError, RunError
from ipusim.layout.memo import compiling
from ipusim.profiling.fit import overflow
from ipusim.profiling.words import metric
from ipusim.runtime.home import Home
from ipusim.search.search import Goal, Search
from ipusim.search.space import Point, Space
from ipusim.search.time_bounds import Bounds
from ipusim.search.trial import Trial
from ipusim.support.progress import Progress, silent
from ipusim.sweeps.pool import ray_pool
from ipusim.sweeps.study import Study
from ipusim.tuning.spaces import Variables

GOALS = ("throughput", "latency", "energy")
MAX_ESTIMATES = 200
_TOLERANCE, _MOST_FILL, _LEEWAY = 1.01, 1.7, 1.05
# When nothing will do, so many more estimates look for what comes nearest.
_NEAREST_ESTIMATES, _MOST_ACTORS = 6, 64


@dataclass(frozen=True)
class Tuned:
    """A configuration that was estimated. `options` are a session's keywords, and `summary` is its estimate's."""

    options: dict[str, Any]
    summary: dict[str, Any]
    #: Samples or tokens in a second. Without a batch, runs in a second.
    throughput: float
    #: Of a micro-batch; in training of a step, and in generation of a token.
    latency_seconds: float
    total_ipus: int
    max_tile_bytes: int
    #: What the search chose, as flags of the command line.
    flags: str
    #: Why it does not fit. It is empty for all that `tune` returns.
    overflow: str = ""
    #: For a sample or a token. Without a batch, for a run.
    joules: float = 0.0


@dataclass(frozen=True)
class _Work:
    study: Study
    variables: Variables

    def outcome(self, point: Point) -> Trial:
        settings = self.variables.settings(point)
        try:
            found = self.study.estimated(settings)
        except Error as error:
            return Trial(point, None, error.with_traceback(None))
        figures = found.trial().figures
        assert figures
        times = figures.times
        tuned = Tuned(
            self.study.keywords(settings),
            found.summary(),
            (figures.samples or 1) / times.run if times.run else 0.0,
            times.run if self.is_timed_whole else times.latency,
            figures.total_ipus,
            figures.max_tile_bytes,
            self.variables.flags(settings),
            "" if found.fullest.memory.fits else overflow(found.fullest),
            figures.joules / (figures.samples or 1),
        )
        return Trial(point, figures, result=tuned)

    def failure(self, message: str) -> Trial:
        return Trial({}, None, RunError(message))

    @property
    def is_timed_whole(self) -> bool:
        return self.study.method is not None or self.study.generate is not None


class Tuner:
    def __init__(self, study: Study, variables: Variables, space: Space, goal: str, most_seconds: float | None) -> None:
        self._work, self._space, self.most_seconds = _Work(study, variables), space, most_seconds
        self.search = Search(space, self._goal(goal, most_seconds))
        #: Whether the search ran to its end, and was not stopped by Ctrl-C or the limit on estimates.
        self.is_complete = self.is_interrupted = False
        self.trials: list[Trial] = []
        self.unit = "samples" if study.generate is None else "tokens"

    def run(self, backend: str, actors: int | None, address: str | None, progress: Progress) -> list[Tuned]:
        """The configurations that will do, best first."""
        Home(backend, actors, address)
        try:
            with compiling(), self._estimator(backend, actors, address, progress) as (estimate, width):
                self._follow(self.search, estimate, width, MAX_ESTIMATES, progress)
                if not self.search.ranked():
                    self._find_nearest(estimate, progress)
                self.is_complete = not self.search.proposals()
        except KeyboardInterrupt:
            if not self.search.ranked():
                raise
            self.is_interrupted = True
        if not (ranked := self.search.ranked()):
            raise self._refusal()
        return [trial.result for trial in ranked]

    def _goal(self, name: str, most_seconds: float | None, most_fill: float = _MOST_FILL) -> Goal:
        def score(space: Space, times: Bounds) -> Array:
            latency = times.run if self._work.is_timed_whole else times.latency
            found = (
                1 / latency if name == "latency" else space.batch / (times.joules if name == "energy" else times.run)
            )
            return np.where(latency <= (most_seconds or np.inf), found, 0)

        return Goal(score, _TOLERANCE, most_fill, is_hopeful=True, leeway=_LEEWAY)

    @contextlib.contextmanager
    def _estimator(
        self, backend: str, actors: int | None, address: str | None, progress: Progress
    ) -> Iterator[tuple[Callable[[list[Point]], list[Trial]], int]]:
        """Gives what estimates some points, and how many it takes at once."""
        if backend != "ray":
            yield lambda points: list(map(self._work.outcome, points)), 1
            return
        with ray_pool(self._work, actors, address, _MOST_ACTORS, progress) as pool:
            yield lambda points: pool.run(points, silent), pool.size

    def _follow(
        self, search: Search, estimate: Callable[[list[Point]], list[Trial]], width: int, most: int, progress: Progress
    ) -> None:
        """Further actors estimate what may be asked for next. The search takes the same course without them."""
        ready: dict[int, Trial] = {}
        for _ in range(most):
            if not (numbers := search.proposals(width)):
                return
            ranked = self.search.ranked()
            best = f"; the best has {_figures(ranked[0].result)}" if ranked else ""
            progress(f"Estimate {len(self.trials) + 1}{best}", 0, 0)
            if numbers[0] not in ready:
                numbers = [number for number in numbers if number not in ready]
                ready |= zip(numbers, estimate(list(map(search.space.point, numbers))), strict=True)
            self._record(replace(ready.pop(numbers[0]), point=search.space.point(numbers[0])), search)

    def _record(self, trial: Trial, search: Search) -> None:
        is_lack = isinstance(trial.error, DoesNotFitError | OffchipFullError)
        if trial.error and not is_lack and (not self.trials or isinstance(trial.error, RunError)):
            raise trial.error  # The first is the plainest configuration, so the fault is not the search's.
        self.trials.append(trial)
        for each in dict.fromkeys((self.search, search)):
            each.record(trial)

    def _find_nearest(self, estimate: Callable[[list[Point]], list[Trial]], progress: Progress) -> None:
        search = Search(self._space, self._goal("latency", None, np.inf), self.trials)
        self._follow(search, estimate, 1, _NEAREST_ESTIMATES, progress)
        if not search.ranked() and (number := search.likeliest()) not in search.trials:
            point = self._space.point(number)
            self._record(replace(estimate([point])[0], point=point), search)

    def _refusal(self) -> Error:
        if fitting := [trial.result for trial in self.trials if trial.fits]:
            nearest = min(fitting, key=lambda each: each.latency_seconds)
            return Error(
                f"no configuration that fits has a latency of at most {metric(self.most_seconds or 0, 's')}. "
                f"The nearest has {metric(nearest.latency_seconds, 's')}, with {nearest.flags or 'the given options'}"
            )
        tried = f"none of the {len(self._space):,} configurations fits; {len(self.trials):,} were estimated."
        if not (trial := self.search.nearest()):
            return DoesNotFitError(f"{tried} The last was refused: {self.trials[-1].error}")
        is_settled = "precision" in {*self._work.study.options, *self._space.varied}
        may_halve = trial.point["precision"] != "float16" and not is_settled
        return DoesNotFitError(
            f"{tried} The nearest is with {trial.result.flags or 'the given options'}: {trial.result.overflow}\n"
            f"More chips (--max-ipus){' or --allow precision' * may_halve} may help."
        )


def _figures(tuned: Tuned) -> str:
    return f"{tuned.throughput:,.0f} a second at {metric(tuned.latency_seconds, 's')} and {metric(tuned.joules, 'J')}"
