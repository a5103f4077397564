"""Checkpoints for `ipusim train`: where a run is in its data, and what it has seen so far."""

import os
from collections.abc import Mapping
from typing import Any

from ipusim.cli.batches import Batches
from ipusim.cli.streams import say
from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.training.checkpoint import check_settings, digest
from ipusim.training.session import StepResult, TrainingSession

_DEFAULT_EVERY = 100


class Checkpoints:
    """The order of the batches follows from these settings, so the count of steps is the place in the data."""

    def __init__(
        self,
        path: str,
        every: int | None,
        session: TrainingSession,
        batches: Batches,
        fixed: Mapping[str, Array],
        *,
        labels: str | None,
        is_shuffled: bool,
    ) -> None:
        self._path, self._every, self._session = path, every or _DEFAULT_EVERY, session
        self._steps_kept = 0
        self._order: dict[str, Any] = {
            "data set": digest(sorted({**batches.arrays, **fixed}.items())),
            "array of labels": labels,
            "batch size": batches.size,
            "count of batches in an epoch": batches.per_epoch,
            "data order": "shuffled" if is_shuffled else "as stored",
        }

    def resume(self, steps: int) -> list[StepResult]:
        """Loads the file if there is one, and returns the results of the steps that it has behind it."""
        if not os.path.exists(self._path):  # noqa: PTH110  # Unlike Path's, it never raises.
            return []
        position = self._session.load_checkpoint(self._path)
        try:
            check_settings(self._path, position["order"], self._order)
            results = [StepResult(float(a), bool(b), bool(c), float(d)) for a, b, c, d in position["results"]]
        except (LookupError, TypeError, ValueError) as error:
            raise Error(f"{self._path} was not written by ipusim train, so it has no place in the data") from error
        # The last step ends an accumulation, which one that is already behind us cannot do.
        is_accumulating = bool(results) and not (results[-1].updated or results[-1].skipped)
        if len(results) + is_accumulating > steps:
            raise Error(
                f"{self._path} is {len(results):,} step(s) into a longer training than one of {steps:,}; "
                "ask for more steps, or name another file to start afresh"
            )
        say(f"Resuming from {self._path}, after step {len(results):,} of {steps:,}.")
        self._steps_kept = len(results)
        return results

    def after_step(self, results: list[StepResult], steps: int) -> None:
        if len(results) % self._every == 0 or len(results) == steps:
            self._write(results)

    def on_stop(self, results: list[StepResult]) -> None:
        if len(results) != self._steps_kept:
            self._write(results)
        say(f"{self._path} holds the state after step {len(results):,}. Run the same command again to go on.")

    def _write(self, results: list[StepResult]) -> None:
        rows = [[each.loss, each.updated, each.skipped, each.loss_scale] for each in results]
        self._session.save_checkpoint(self._path, {"order": self._order, "results": rows})
        self._steps_kept = len(results)
