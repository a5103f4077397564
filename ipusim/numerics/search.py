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
# For quantised weights, about three times the error that rounding gives one product with normally distributed weights.
_USUAL_ERRORS = {"none": HALF_ERROR, "int8": 0.02, "int4": 0.25}
# A trial helps if it leaves less than this share of the error.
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
        trials, faults, failure = self._trials, None, None
        try:
            if trials.run(()).error > self._usual_error:
                needed, likely, diagnosis = self._repairs()
                self._grow([*needed, *likely], ranking(diagnosis))
                self._prune(needed)
            if (best := self._best()) and trials.diagnose(()).faults:
                faults = tuple(trials.diagnose(best.nodes).faults.values())
        except Error as error:  # Such as a host without room for float32. What was found so far is still of use.
            failure = str(error)
        return Sparing(self._usual_error, trials.before, trials.made, self._best(), faults, failure)

    def _repairs(self) -> tuple[list[str], list[str], Diagnosis]:
        """The nodes that overflow, those that seem to underflow, and the diagnosis with both spared."""
        needed, likely, diagnosis = list[str](), list[str](), self._trials.diagnose(())
        for _ in range(_MOST_REPAIRS):
            needed += [name for name in overflowing(diagnosis) if name not in needed]
            likely = [name for name in dict.fromkeys([*likely, *underflowing(diagnosis)]) if name not in needed]
            diagnosis = self._trials.diagnose([*needed, *likely])
        return needed, likely, diagnosis

    def _grow(self, first: Sequence[str], ranked: Sequence[str]) -> None:
        """Spares twice as many of the ranked nodes each time, and passes over one with which the model does not fit."""
        trial, count = self._trials.run(first), 1
        if self._is_good(trial) or not self._fits(trial):
            return
        taken, waiting = list[str](), [name for name in ranked if name not in first]
        while waiting and count and not self._is_good(trial) and self._has_trials():
            more, waiting = waiting[:count], waiting[count:]
            if self._fits(trial := self._trials.run([*first, *taken, *more])):
                taken += more
                count = min(len(taken), _MOST_NODES - len(taken))
            elif len(more) > 1:
                waiting, count = more + waiting, len(more) // 2

    def _prune(self, needed: Collection[str]) -> None:
        """Tries the best trial without half of its nodes, then without a quarter and so on, the least blamed first."""
        if not (best := self._best()):
            return
        groups = _halves([name for name in best.nodes if name not in needed])
        while groups and self._has_trials():
            left_out = groups.pop(0)
            fewer = self._trials.run([name for name in best.nodes if name not in left_out])
            if fewer is self._best():
                best = fewer
            elif len(left_out) > 1:
                groups += _halves(left_out)

    def _best(self) -> Trial | None:
        """The fewest nodes that bring the error down to the usual one or, failing that, about as far as any did."""
        helpful = [trial for trial in self._trials.made if self._helps(trial)]
        least_error = min((trial.error for trial in helpful), default=0)
        good = (trial for trial in helpful if trial.error <= max(self._usual_error, _SLACK * least_error))
        return min(good, key=lambda trial: (len(trial.nodes), trial.error), default=None)

    def _is_good(self, trial: Trial) -> bool:
        return self._helps(trial) and trial.error <= self._usual_error

    def _helps(self, trial: Trial) -> bool:
        return self._fits(trial) and trial.error < _MOST_LEFT * self._trials.run(()).error

    def _fits(self, trial: Trial) -> bool:
        """A model that is run although it does not fit may go on so."""
        return trial.fits or not self._trials.run(()).fits

    def _has_trials(self) -> bool:
        return len(self._trials.made) < MOST_TRIALS


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [half for half in (names[middle:], names[:middle]) if half]
