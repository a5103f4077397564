"""Looks for a few nodes that are worth keeping in float32: it spares more and more, and then as few as will do."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ipusim.errors import Error
from ipusim.numerics.blame import overflowing, ranking, underflowing
from ipusim.numerics.diagnosis import Diagnosis
from ipusim.numerics.findings import HALF_ERROR, Numerics, Sparing, Trial
from ipusim.numerics.trials import Subject, Trials
from ipusim.options import Options
from ipusim.support.progress import Progress

MOST_TRIALS = 10
# How often a diagnosis is repeated, to see what lies behind an overflow or a NaN.
_MOST_REPAIRS = 2
# Beside those that overflow or underflow.
_MOST_NODES = 16
# For quantised weights, about twice the error that rounding gives one product with normally distributed weights.
_USUAL_ERRORS = {"none": HALF_ERROR, "int8": 0.015, "int4": 0.2}
# A trial helps if it leaves no more than this share of the error.
_MOST_LEFT = 0.75
# Fewer nodes are worth an error that is larger by this factor.
_SLACK = 1.1


def examine(subject: Subject, progress: Progress, *, suggest: bool) -> Numerics:
    diagnosis = subject.diagnose({}, progress)
    numerics, usual_error = Numerics(tuple(diagnosis.faults.values()), diagnosis.rows), _usual_error(subject.options)
    if not suggest or usual_error is None or (diagnosis.error <= usual_error and not diagnosis.faults):
        return numerics
    return replace(numerics, sparing=_Search(Trials(subject, diagnosis, progress), usual_error).sparing())


def _usual_error(options: Options) -> float | None:
    """None if no option loses precision, so that there is nothing to spare a node from."""
    is_exact = options["precision"] != "float16" and options["quantize"] == "none"
    return None if is_exact else _USUAL_ERRORS[options["quantize"]]


class _Search:
    def __init__(self, trials: Trials, usual_error: float) -> None:
        self._trials, self._usual_error = trials, usual_error

    def sparing(self) -> Sparing:
        trials, suggestion, faults, failure = self._trials, None, None, None
        try:
            if (before := trials.run(())).error > self._usual_error:
                suggestion = self._suggestion(before)
            if suggestion and trials.diagnose(()).faults:
                faults = tuple(trials.diagnose(suggestion.nodes).faults.values())
        except Error as error:  # Such as a host without room for float32. The diagnosis is still of use.
            failure = str(error)
        return Sparing(self._usual_error, trials.before, trials.made, suggestion, faults, failure)

    def _suggestion(self, before: Trial) -> Trial | None:
        needed, likely, diagnosis = self._repairs()
        goal = min(self._usual_error, _MOST_LEFT * before.error)
        self._grow([*needed, *likely], ranking(diagnosis), goal)
        most_error = _MOST_LEFT * before.error
        helpful = [each for each in self._trials.made if self._fits(each) and each.error < most_error]
        if not helpful:
            return None
        least_error = min(each.error for each in helpful)
        goal = goal if least_error <= goal else min(_SLACK * least_error, most_error)
        first = min((each for each in helpful if each.error <= goal), key=lambda each: len(each.nodes))
        return self._pruned(first, needed, goal)

    def _repairs(self) -> tuple[list[str], list[str], Diagnosis]:
        """The nodes that overflow, those that seem to underflow, and the diagnosis with both spared."""
        needed, likely, diagnosis = list[str](), list[str](), self._trials.diagnose(())
        for _ in range(_MOST_REPAIRS):
            needed += [name for name in overflowing(diagnosis) if name not in needed]
            likely = [name for name in dict.fromkeys([*likely, *underflowing(diagnosis)]) if name not in needed]
            diagnosis = self._trials.diagnose([*needed, *likely])
        return needed, likely, diagnosis

    def _grow(self, first: Sequence[str], ranked: Sequence[str], goal: float) -> None:
        """Doubles the number of ranked nodes that are spared. Those with which the model does not fit are passed over."""
        if first and (trial := self._trials.run(first)).error <= goal and self._fits(trial):
            return
        taken, waiting = list[str](), [name for name in ranked if name not in first]
        count = 1
        while waiting and count and self._has_trials():
            more, waiting = waiting[:count], waiting[count:]
            trial = self._trials.run([*first, *taken, *more])
            if self._fits(trial):
                if trial.error <= goal:
                    return
                taken += more
                count = min(len(taken), _MOST_NODES - len(taken))
            elif len(more) > 1:
                waiting, count = more + waiting, len(more) // 2

    def _pruned(self, trial: Trial, needed: Collection[str], goal: float) -> Trial:
        """Leaves out ever shorter runs of the nodes, the least blamed first, wherever the goal is still met."""
        runs = _halves([name for name in trial.nodes if name not in needed])
        while runs and self._has_trials():
            left_out = runs.pop(0)
            fewer = self._trials.run([name for name in trial.nodes if name not in left_out])
            if fewer.error <= goal and self._fits(fewer):
                trial = fewer
            elif len(left_out) > 1:
                runs += _halves(left_out)
        return trial

    def _fits(self, trial: Trial) -> bool:
        """A model that is run although it does not fit may go on so."""
        return trial.fits or not self._trials.run(()).fits

    def _has_trials(self) -> bool:
        return len(self._trials.made) < MOST_TRIALS


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [half for half in (names[middle:], names[:middle]) if half]
