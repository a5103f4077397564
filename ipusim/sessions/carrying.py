"""The host's side of the option `state`: it sets and reads what one run leaves on the tiles for the next."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.inputs import bound_shapes
from ipusim.sessions.compiler import Compiled
from ipusim.sessions.runner import Runner
from ipusim.sessions.sources import Source


class Carrier:
    def __init__(self, source: Source, runner: Runner) -> None:
        self._source, self._runner = source, runner
        #: The program of the last run, whose shapes the state has.
        self._last: Compiled | None = None

    def with_shapes(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The feeds, and for each state that is not among them an array that only has its shape."""
        inputs, shapes = self._source.inputs, self._last.shapes if self._last else {}
        kept = [name for name in shapes if inputs[name].is_state and name not in feeds]
        found = {**feeds, **{name: np.broadcast_to(np.zeros((), inputs[name].dtype), shapes[name]) for name in kept}}
        try:
            if kept:
                bound_shapes({name: inputs[name] for name in found}, found, {}, {})
        except Error as error:
            bound_shapes({name: inputs[name] for name in feeds}, feeds, {}, {})  # The feeds alone may be at fault.
            raise Error(f"{error}. The state keeps its shape from run to run, unless it is given anew") from None
        return found

    def as_inputs(self, compiled: Compiled, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The feeds of a program that keeps no state, and takes the present one as inputs."""
        states = {name: spec for name, spec in self._source.inputs.items() if spec.is_state}
        zeros = {name: np.zeros(compiled.shapes[name], spec.dtype) for name, spec in states.items()}
        return {**zeros, **self.read(), **feeds}

    def give(self, compiled: Compiled, feeds: Mapping[str, Array]) -> Callable[[], None]:
        """A state that is among the feeds replaces the one on the tiles. Returns how to undo that."""
        given = {name: each for name, each in compiled.graph.carried.items() if name in feeds}
        if not given:
            return lambda: None
        before, last = dict(self._runner.state()), self._last
        state = dict(before)
        for name, (variable, _, cut) in given.items():
            names, value = compiled.part_names(name), feeds[name]
            parts = cut.split(value, len(names)) if cut and value.shape == cut.shape else [value] * len(names)
            with np.errstate(over="ignore"):
                state.update(
                    zip(names, (x.reshape(variable.whole_shape).astype(variable.storage) for x in parts), strict=True)
                )
        self._runner.restore(state.items())
        self._last = compiled

        def undo() -> None:
            self._runner.restore(before.items())
            self._last = last

        return undo

    def run(self, compiled: Compiled, feeds: Mapping[str, Array]) -> dict[str, Array]:
        with contextlib.ExitStack() as unless_done:
            unless_done.callback(self.give(compiled, feeds))
            outputs = self._runner.run(compiled, feeds)
            unless_done.pop_all()
        self._last = compiled if compiled.graph.carried else None
        return outputs

    def read(self) -> dict[str, Array]:
        found = {}
        for name, (variable, _, cut) in self._last.graph.carried.items() if self._last else ():
            assert self._last
            names = self._last.part_names(name)
            saved = dict(self._runner.state(names))
            parts = [saved.get(each, np.zeros(variable.whole_shape, variable.storage)) for each in names]
            found[name] = (cut.join_arrays(parts) if cut else parts[0]).astype(variable.dtype)
        return found
