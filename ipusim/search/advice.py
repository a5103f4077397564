"""Searches near one configuration: for changes with which it fits or, if it does, is faster."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ipusim.deployment import Deployment
from ipusim.options import Options, chip_of
from ipusim.profiling.profile import Suggestion
from ipusim.search.chips import fewest_chips
from ipusim.search.choices import CHANGING_RESULTS, PROPORTIONS, ladder, offloads, powers_of_two, savers_off
from ipusim.search.flags import flags_of
from ipusim.search.search import THROUGHPUT, Goal, Search
from ipusim.search.space import BATCH, Point, Space, axis, parts_of
from ipusim.search.trial import Trial

#: For all changes together, beside those that find the fewest chips.
MOST_ESTIMATES = 8
_ESTIMATES_FOR_EACH, _LEAST_SPEEDUP, _MOST_FILL = 2, 1.02, 1.3
_HALVINGS, _IO_TILES = 4, 32


@dataclass(frozen=True)
class Subject:
    """A program, and how to estimate others like it. Its point has all options, the batch, and a decoder's context."""

    trial: Trial
    estimate: Callable[[Point], Trial]
    #: The keywords that set a batch, if the model takes another.
    batch_keywords: Callable[[int], Mapping[str, Any]] | None
    #: Whether that is a batch of samples, which micro-batches and replicas can share.
    has_samples: bool
    #: Keywords that every suggestion needs, to be the program that was estimated.
    settled: Mapping[str, Any]
    #: The shortest context that would do.
    least_context: int = 0


def suggestions(subject: Subject) -> tuple[Suggestion, ...]:
    """Those with fewer chips come first, then those that keep the results, then the faster."""
    adviser = _Adviser(subject)
    found = adviser.faster() if subject.trial.fits else adviser.fitting()
    made = {each.flags: each for each in map(adviser.suggestion, found)}
    return tuple(sorted(made.values(), key=lambda each: (each.total_ipus, each.changes_results, -each.speedup)))


class _Adviser:
    def __init__(self, subject: Subject) -> None:
        assert subject.trial.figures
        self._subject, self._base, self._figures = subject, subject.trial.point, subject.trial.figures
        self._trials, self._left = [subject.trial], MOST_ESTIMATES
        self._options, self._is_decoder = cast("Options", self._base), "context" in self._base
        self._part_batch = int(subject.trial.part_batch)

    def fitting(self) -> list[Trial]:
        """The least change of each kind that fits or, if there is none, of several kinds together."""
        found = [trial for line in self._saving_lines() for trial in self._least(_ESTIMATES_FOR_EACH, line)]
        found += self._more_chips()
        if not any(trial.point["ipus"] == self._base["ipus"] for trial in found):
            lines = self._smaller_batches(), self._half(), self._recomputing(), self._shorter_contexts()
            axes = ([{}, *line] for line in lines)
            found += self._least(self._left, *axes, most_fill=_MOST_FILL if found else math.inf)
        return found

    def faster(self) -> list[Trial]:
        lines = [[change] for change in savers_off(self._base)]
        found = [trial for line in lines for trial in self._best(THROUGHPUT, 1, line)]
        goal = Goal(THROUGHPUT.score, _LEAST_SPEEDUP, _MOST_FILL)
        for line in self._speeding_lines():
            found += self._best(goal, _ESTIMATES_FOR_EACH, line)
        return [trial for trial in found if self._speedup(trial) >= _LEAST_SPEEDUP]

    def suggestion(self, trial: Trial) -> Suggestion:
        assert trial.figures
        subject, figures = self._subject, trial.figures
        keywords = {name: value for name, value in trial.point.items() if name != BATCH and value != self._base[name]}
        if subject.batch_keywords and trial.point[BATCH] != self._base[BATCH]:
            keywords = {**subject.batch_keywords(trial.point[BATCH]), **keywords}
        keywords = {**keywords, **{name: value for name, value in subject.settled.items() if name not in keywords}}
        return Suggestion(
            json.dumps(keywords),
            flags_of(keywords, instead_of={name: self._base[name] for name in self._base.keys() - subject.settled}),
            figures.cycles,
            figures.samples,
            figures.latency_cycles,
            figures.max_tile_bytes,
            figures.total_ipus,
            self._speedup(trial),
            any(name in CHANGING_RESULTS for name in keywords),
        )

    # Lines of changes, the least first

    def _saving_lines(self) -> Iterator[Sequence[Point]]:
        base, chip = self._base, chip_of(self._options)
        yield from (self._shorter_contexts(), self._smaller_batches(), self._half(), self._recomputing())
        counts = [count for count in range(2, min(self._part_batch, 1024) + 1) if not self._part_batch % count]
        counts = counts if self._subject.has_samples else []
        yield axis("micro_batches", [base["micro_batches"] * count for count in counts])
        yield axis("memory_proportion", [share for share in PROPORTIONS if share < base["memory_proportion"]])
        kinds = offloads(chip, is_training=self._figures.is_training, is_decoder=self._is_decoder)
        yield axis("offload", [each for each in kinds if set(each) > set(base["offload"])])
        yield axis("quantize", ["int8", "int4"] * (self._is_decoder and base["quantize"] == "none"))
        yield axis("replicas", [base["replicas"] * count for count in counts])
        yield axis("tensor_parallel", [base["tensor_parallel"] * count for count in (2, 4, 8)])

    def _speeding_lines(self) -> Iterator[Sequence[Point]]:
        base, batch = self._base, self._base[BATCH]
        yield self._half() or axis("partials", ["float16"] * (base["partials"] != "float16"))
        yield axis(BATCH, [2 * batch, 4 * batch] * bool(self._subject.batch_keywords))
        if self._subject.has_samples and (base["ipus"] > 1 or self._figures.is_training):
            factors = powers_of_two(4 * base["ipus"])[1:]
            yield [{"micro_batches": base["micro_batches"] * each, BATCH: batch * each} for each in factors]
        is_waiting = base["offload"] and not base["io_tiles"] and chip_of(self._options).tiles > 8 * _IO_TILES
        yield axis("io_tiles", [_IO_TILES] * bool(is_waiting))

    def _smaller_batches(self) -> Sequence[Point]:
        sizes = ladder(max(self._part_batch - 1, 0)) if self._subject.batch_keywords else []
        return axis(BATCH, [size * parts_of(self._base) for size in reversed(sizes)])

    def _shorter_contexts(self) -> Sequence[Point]:
        context = self._base.get("context", 0)
        halves = {max(context >> halvings, self._subject.least_context) for halvings in range(1, _HALVINGS + 1)}
        return axis("context", sorted((each for each in halves if each < context), reverse=True))

    def _half(self) -> Sequence[Point]:
        return axis("precision", ["float16"] * (self._base["precision"] != "float16"))

    def _recomputing(self) -> Sequence[Point]:
        return axis("recompute", [True] * (self._figures.is_training and not self._base["recompute"]))

    # Searches

    def _more_chips(self) -> list[Trial]:
        """Only if some number of them is likely to fit."""
        deployment = Deployment.of(self._options)
        ranks, most = deployment.tensor_parallel, deployment.most_chips
        start = min(most, max(deployment.likely_chips(self._figures.resident_chips / ranks), deployment.chips + 1))
        space = Space(self._base, axis("ipus", [min(most, 4 * start)]))
        if not Search(space, Goal(THROUGHPUT.score, most_fill=_MOST_FILL), self._trials[:1]).proposals():
            return []
        first = self._subject.estimate({**self._base, "ipus": start})
        found = fewest_chips(self._subject.estimate, first, deployment, self._trials)
        return [found] * found.fits

    def _least(self, most: int, *axes: Sequence[Point], most_fill: float = _MOST_FILL) -> list[Trial]:
        """A fit ends the search, unless a lesser change is likely to fit too."""
        found = self._best(Goal(_earliest, most_fill=most_fill), most, *axes, stops=True)
        return self._best(Goal(_earliest, most_fill=0.9), most // 2, *axes) or found if found else found

    def _best(self, goal: Goal, most: int, *axes: Sequence[Point], stops: bool = False) -> list[Trial]:
        search = Search(Space(self._base, *axes), goal, self._trials)
        for _ in range(min(most, self._left)):
            if not (stops and search.ranked()):
                search.run(self._estimate, 1)
        return search.ranked()[:1]

    def _estimate(self, point: Point) -> Trial:
        self._left -= 1
        self._trials.append(self._subject.estimate(point))
        return self._trials[-1]

    def _speedup(self, trial: Trial) -> float:
        assert trial.figures
        return float(trial.point[BATCH] / self._base[BATCH] * (self._figures.cycles or 1) / (trial.figures.cycles or 1))


def _earliest(space: Space, _: object) -> Any:
    return 1 / (1 + space.remoteness)
