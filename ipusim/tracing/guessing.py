"""Guesses what the tiles will compute, so that the program after a cut can be compiled before they have run."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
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
        self._kept: OrderedDict[Variable, Array] = OrderedDict()
        self._kept_bytes = 0
        self._missing: dict[Variable, str | None] = {}

    def missing_input(self, view: View) -> str | None:
        """An input that the value follows from, and that is not among the feeds."""

        def first(variables: Iterable[Variable]) -> str | None:
            return next(filter(None, map(self._missing.get, variables)), None)

        for each in self._graph.ancestors(view.variables, self._missing, _reads):
            if isinstance(each, Op):
                self._missing.update(dict.fromkeys(each.writes, first(_reads(each))))
            elif self._is_input(each) and each.name not in (*self._feeds, *self._graph.options["state"].values()):
                self._missing[each] = each.name
        return first(view.variables)

    def guess(self, view: View) -> Array:
        found = self._graph.ancestors(view.variables, self._kept, _reads)
        ops = [each for each in found if isinstance(each, Op)]
        starts = {each: self._loader(each) for each in found if isinstance(each, Variable)}
        latest = list(_as_many_as_fit([variable for op in ops for variable in op.writes]))
        value, *results = run_ops(self._graph, ops, starts, [view, *map(View.of, latest)])
        for variable, result in reversed([*zip(latest, results, strict=True)]):
            self._keep(variable, result)
        return value

    def settle(self, view: View, value: Array) -> None:
        """Later guesses follow from the value that the tiles gave."""
        if view.whole:
            self._keep(view.whole, value.reshape(view.whole.shape))

    def _keep(self, variable: Variable, value: Array) -> None:
        self._kept_bytes += variable.chip_bytes * (variable not in self._kept)
        self._kept[variable] = value
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[0].chip_bytes

    def _loader(self, variable: Variable) -> Loader:
        graph = self._graph
        if variable in self._kept or variable in graph.known:
            return partial(np.asarray, self._kept[variable] if variable in self._kept else graph.known[variable])
        if variable.name in self._feeds and self._is_input(variable):
            return partial(np.asarray, self._feeds[variable.name])
        zeros = partial(np.zeros, variable.shape, variable.dtype)
        return graph.constants.get(variable) or graph.state.get(variable) or zeros

    def _is_input(self, variable: Variable) -> bool:
        return variable.name in self._graph.inputs and self._graph.inputs[variable.name].variable == variable


def _reads(op: Op) -> Iterable[Variable]:
    return outside_reads([[op]])


def _as_many_as_fit(variables: list[Variable]) -> Iterator[Variable]:
    """From the last backwards."""
    room_bytes = _KEPT_BYTES
    for variable in reversed(variables):
        if (room_bytes := room_bytes - variable.chip_bytes) < 0:
            return
        yield variable
