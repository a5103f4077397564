"""Runs a model with nodes spared, and measures its outputs against those of float32."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple, Protocol

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, Array, is_float, largest
from ipusim.numerics.diagnosis import Diagnosis
from ipusim.numerics.findings import Trial
from ipusim.numerics.naming import patterns_for
from ipusim.numerics.tally import Distance
from ipusim.options import Options
from ipusim.profiling.profile import Profile
from ipusim.support.progress import Progress

ON_ONE_CHIP: Final[Mapping[str, Any]] = {"ipus": 1, "pins": {}, "offload": (), "tensor_parallel": 1}
# A split that suits packed weights may not suit others.
_IN_FLOAT32: Final = {**ON_ONE_CHIP, "precision": "float32", "quantize": "none", "keep_float32": (), "splits": {}}


class Run(NamedTuple):
    outputs: Mapping[str, Array]
    #: For a decoder, that of decoding.
    profile: Profile
    prefill: Profile | None = None


class Subject(Protocol):
    """A model with its inputs. `changes` are options that replace its own."""

    @property
    def options(self) -> Options: ...

    def diagnose(self, changes: Mapping[str, Any], progress: Progress) -> Diagnosis: ...

    def run(self, changes: Mapping[str, Any], progress: Progress) -> Run:
        """A first run in this process, also if the program does not fit."""


class Trials:
    """Each method takes the names of nodes to spare beside those that were given, and does its work once for them."""

    def __init__(self, subject: Subject, diagnosis: Diagnosis, progress: Progress) -> None:
        self._subject, self._progress, self._nodes = subject, progress, list(diagnosis.tallies)
        self._diagnoses = {frozenset[str](): diagnosis}
        self._runs: dict[frozenset[str], Trial] = {}
        self._expected: Mapping[str, Array] | None = None

    @property
    def before(self) -> Trial | None:
        return self._runs.get(frozenset())

    @property
    def made(self) -> tuple[Trial, ...]:
        return tuple(trial for names, trial in self._runs.items() if names)

    def diagnose(self, names: Collection[str]) -> Diagnosis:
        if (key := frozenset(names)) not in self._diagnoses:
            progress = self._labelled("With nodes spared")
            self._diagnoses[key] = self._subject.diagnose({"keep_float32": self._patterns(names)}, progress)
        return self._diagnoses[key]

    def run(self, names: Collection[str]) -> Trial:
        if self._expected is None:
            self._expected = self._subject.run(_IN_FLOAT32, self._labelled("In float32")).outputs
        if (key := frozenset(names)) not in self._runs:
            patterns = self._patterns(names)
            label = f"Trial {len(self.made) + 1} of --keep-float32" if names else "With the options as given"
            run = self._subject.run({"keep_float32": patterns}, self._labelled(label))
            self._runs[key] = _measured(run, self._expected, patterns, tuple(names))
        return self._runs[key]

    def _patterns(self, names: Collection[str]) -> tuple[str, ...]:
        return (*self._subject.options["keep_float32"], *patterns_for(names, self._nodes))

    def _labelled(self, label: str) -> Progress:
        return lambda task, done, total: self._progress(f"{label}: {task.lower()}", done, total)


def _measured(run: Run, expected: Mapping[str, Array], patterns: tuple[str, ...], names: tuple[str, ...]) -> Trial:
    compared = [_compared(run.outputs[name], values) for name, values in expected.items()]
    memories = [each.memory for each in (run.profile, run.prefill) if each]
    return Trial(
        keep_float32=patterns,
        nodes=names,
        error=max((error for error, _ in compared), default=0.0),
        not_finite=sum(count for _, count in compared),
        cycles=run.profile.cycles.total,
        prefill_cycles=run.prefill.cycles.total if run.prefill else None,
        max_tile_bytes=max(each.max_tile_bytes for each in memories),
        total_ipus=run.profile.chip.ipus,
        fits=all(each.fits for each in memories),
    )


def _compared(actual: Array, expected: Array) -> tuple[float, int]:
    """The relative error, and how many values are not finite though they should be."""
    if actual.shape != expected.shape:  # A size that depends on data has come out otherwise.
        return math.inf, 0
    actual, expected, not_finite = actual.reshape(-1), expected.reshape(-1), 0
    with np.errstate(all="ignore"):
        if is_float(actual.dtype):
            is_mask = (expected <= -largest(FLOAT32)) & (actual <= -largest(FLOAT16))
            actual, expected = actual[~is_mask], expected[~is_mask]
            not_finite = int(np.count_nonzero(~np.isfinite(actual) & np.isfinite(expected)))
        return Distance.between(actual, expected).relative, not_finite
