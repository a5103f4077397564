"""Guesses what the tiles will compute, so that the program after a cut can be compiled before they have run."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Loader, Op, outside_reads
from ipusim.layout.views import Variable, View
from ipusim.tracing.evaluation import run_ops

_KEPT_BYTES = 256 << 20


class Guesser:
    """It works in float32 and from the first values of any state, so the tiles may well find another value."""

    def __init__(self, graph: Builder, feeds: Mapping[str, Array]) -> None:
        self._graph, self._feeds = graph, feeds
        #: The latest results, from which the next guess goes on.
        self._kept: dict[Variable, Array] = {}

    def guess(self, view: View) -> Array:
        found = self._graph.ancestors(view.variables, self._kept, lambda op: outside_reads([[op]]))
        ops = [each for each in found if isinstance(each, Op)]
        starts = {each: self._loader(each) for each in found if isinstance(each, Variable)}
        latest = list(_as_many_as_fit([variable for op in ops for variable in op.writes]))
        value, *results = run_ops(self._graph, ops, starts, [view, *map(View.of, latest)])
        self._kept.update(reversed([*zip(latest, results, strict=True)]))
        self._kept = {variable: self._kept[variable] for variable in [*_as_many_as_fit([*self._kept])][::-1]}
        return value

    def settle(self, view: View, value: Array) -> None:
        """Later guesses follow from the value that the tiles gave."""
        if view.whole:
            self._kept[view.whole] = value.reshape(view.whole.shape)

    def _loader(self, variable: Variable) -> Loader:
        graph = self._graph
        if variable in self._kept or variable in graph.known:
            return partial(np.asarray, self._kept[variable] if variable in self._kept else graph.known[variable])
        if variable.name in self._feeds and (fed := graph.inputs.get(variable.name)) and fed.variable == variable:
            return partial(np.asarray, self._feeds[variable.name])
        zeros = partial(np.zeros, variable.shape, variable.dtype)
        return graph.constants.get(variable) or graph.state.get(variable) or zeros


def _as_many_as_fit(variables: list[Variable]) -> Iterator[Variable]:
    """From the last backwards."""
    room_bytes = _KEPT_BYTES
    for variable in reversed(variables):
        if (room_bytes := room_bytes - variable.chip_bytes) < 0:
            return
        yield variable
