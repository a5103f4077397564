"""The host's side of a run: it cuts weights and inputs into shards, and puts the outputs together."""

from collections.abc import Mapping, Sequence

import numpy as np

from ipusim.dtypes import Array, is_float, saturate
from ipusim.ir.operators import Loader
from ipusim.kernels.access import Access, from_messages
from ipusim.kernels.copies import Copies, copies_between
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Backend, Course, Expendable, Kept
from ipusim.runtime.bounds import choose_bounds
from ipusim.runtime.launches import Router
from ipusim.runtime.replay import CLOCK
from ipusim.runtime.routes import Bounds, Message, host_rank, memory_layout, output_needs
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress, silent, track


class Engine:
    """A schedule loaded on a backend, with its resident data.

    `last` is the engine that the backend had before, and the constants that stay of it.
    """

    def __init__(
        self,
        schedule: Schedule,
        loaders: Mapping[Variable, Loader],
        backend: Backend,
        progress: Progress = silent,
        last: "tuple[Engine, Kept] | None" = None,
        expendable: Expendable = frozenset(),
    ) -> None:
        self._schedule, self._backend = schedule, backend
        #: That of the last run.
        self.course = Course({}, {})
        kept = last[1] if last else {}
        self._bounds: Bounds = last[0]._bounds if last else choose_bounds(schedule, backend.groups)
        backend.load(schedule, self._bounds, kept, expendable)
        for variable in track([each for each in schedule.resident if each not in kept], "Loading weights", progress):
            shards = self._shards(saturate(loaders[variable](), variable.storage), self._cuts(variable))
            backend.store([{variable: shard} for shard in shards])
        if CLOCK in loaders:
            backend.store([{CLOCK: loaders[CLOCK]()}] * backend.groups)
        self._input_cuts = {name: self._cuts(variable) for name, variable in schedule.inputs.items()}
        inbox = Router(schedule, self._bounds, host_rank(self._bounds)).inbox(output_needs(schedule))
        self._outputs = {
            name: Access.of(view, Boxes.whole(view.shape).packed(), view.shape, lambda variable: [inbox[variable]])
            for name, view in schedule.outputs.items()
        }

    def run(self, inputs: Mapping[str, Array], progress: Progress = silent) -> dict[str, Array]:
        """Takes inputs of the right shapes and types."""
        messages: list[dict[Variable, Array]] = [{} for _ in range(self._backend.groups)]
        with np.errstate(over="ignore"):
            for name, variable in self._schedule.inputs.items():
                shards = self._shards(inputs[name].astype(variable.storage, copy=False), self._input_cuts[name])
                for message, shard in zip(messages, shards, strict=True):
                    message[variable] = shard
            outputs, self.course = self._backend.run(messages, progress)
            buffers = from_messages(dict(enumerate(outputs)))
            return {
                name: _with_one_nan(access.gather(buffers).astype(self._schedule.outputs[name].dtype, copy=False))
                for name, access in self._outputs.items()
            }

    def read(self, variables: Sequence[Variable]) -> list[Array]:
        """The values that resident variables, or hidden ones, have now, in their storage types."""
        messages = self._backend.fetch(variables)
        return [self._joined(variable, messages) for variable in variables]

    def _joined(self, variable: Variable, messages: Sequence[Message]) -> Array:
        if variable == CLOCK:
            return messages[0][CLOCK].copy()
        flat = np.empty(variable.size, variable.storage)
        for rank, copies in self._cuts(variable).items():
            copies.read(flat, messages[rank][variable])
        return flat.reshape(variable.shape)

    def _cuts(self, variable: Variable) -> Mapping[int, Copies]:
        layout = memory_layout(self._schedule.mappings[variable], self._bounds)
        return copies_between(Boxes.whole((variable.size,)).packed(), layout)

    def _shards(self, values: Array, cuts: Mapping[int, Copies]) -> list[Array]:
        flat = np.ascontiguousarray(values).reshape(-1)
        if self._backend.groups == 1:
            return [flat]
        shards = [np.empty(cuts[rank].count if rank in cuts else 0, flat.dtype) for rank in range(self._backend.groups)]
        for rank, copies in cuts.items():
            copies.write(flat, shards[rank])
        return shards


def hidden_state(schedule: Schedule) -> list[Variable]:
    """What one run leaves for the next outside the tiles' memory. A loader may give it a value."""
    return [CLOCK] if schedule.rounding.is_stochastic else []


def _with_one_nan(values: Array) -> Array:
    """Which NaN an operation passes on differs between vector and scalar instructions, and so with the grouping."""
    if is_float(values.dtype):
        values[np.isnan(values)] = np.nan
    return values
