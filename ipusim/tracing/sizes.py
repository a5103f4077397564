"""Gives lowerings the values that decide shapes and depend on data, and cuts the program at each."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ipusim.dtypes import BOOL, Array, is_float
from ipusim.errors import AfterCutError, Error, MissingInputError
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op, OperatorGraph, Origin
from ipusim.ir.sizes import CLAMPING, PROBE, Size
from ipusim.ir.tensor import Tensor
from ipusim.layout.views import MAX_RANK, Variable, View
from ipusim.ops.primitives.host_read import HostRead, host_read
from ipusim.ops.primitives.map import Map
from ipusim.support.listing import listed
from ipusim.support.patterns import matches
from ipusim.tracing.guessing import Guesser

# A shape is followed back through at most so many maps.
_MAX_MAPS = 16
_SHOWN = 6


class SizeReader:
    """`is_static` says whether the host can work a variable out from what it has."""

    def __init__(self, graph: Builder, feeds: Mapping[str, Array], is_static: Callable[[Variable], bool]) -> None:
        self._graph, self._feeds, self._is_static = graph, feeds, is_static
        self._guesser = Guesser(graph, feeds)
        #: In the order of the program.
        self.sizes: dict[View, Size] = {}
        self._by_node: dict[str, list[Size]] = defaultdict(list)
        #: The keys of those that were not among the feeds.
        self._guessed: set[str] = set()
        if CLAMPING in feeds:
            graph.deciding[CLAMPING] = feeds[CLAMPING]

    def starts(self, view: View) -> list[Variable] | None:
        """The few integers that a value follows from by maps, if it does. All shapes that follow then need one cut."""
        found: dict[Variable, list[Variable] | None] = {}

        def of_all(variables: list[Variable], depth: int) -> list[Variable] | None:
            lists = [found[v] if v in found else found.setdefault(v, of_one(v, depth)) for v in variables]
            return None if None in lists else list(dict.fromkeys(v for each in lists for v in each or ()))

        def of_one(variable: Variable, depth: int) -> list[Variable] | None:
            if self._is_static(variable):
                return []
            if variable.size > MAX_RANK:
                return None
            _, op = self._graph.producers.get(variable, (0, None))
            earlier = of_all(op.reads, depth - 1) if depth and op and isinstance(op.primitive, Map) else None
            return earlier or (None if is_float(variable.dtype) else [variable])

        return None if view.dtype == BOOL else of_all(list(view.variables), _MAX_MAPS)

    def read(self, view: View, origin: Origin, most: int | None = None) -> Array:
        """The size is called after its origin. `most` is a bound that holds for any data."""
        if view not in self.sizes:
            size, value = Size(origin.name, len(self._by_node[origin.name])), None
            try:
                size = self._found(size, view, most)
                value = size.value
            finally:  # If the guess fails, the tiles may yet find the size.
                self.sizes[view] = size
                self._by_node[size.node].append(size)
                with self._graph.attributed(replace(origin.renamed(" (host read)", ""), type="HostRead")):
                    host_read(Tensor(self._graph, view), size.key, value)
        return self.sizes[view].value

    def forget(self, count: int) -> None:
        """Keeps only the first so many, since the ops that read the others were dropped."""
        while len(self.sizes) > count:
            self._by_node[self.sizes.popitem()[1].node].pop()

    @contextlib.contextmanager
    def lowering(self) -> Iterator[None]:
        """Surrounds the lowering of a model. A probe needs only as much of that as can be done."""
        try:
            yield
        except MissingInputError:
            raise
        except Error as error:
            if not self.sizes or any(size.missing for size in self.sizes.values()):
                raise
            if PROBE not in self._feeds:
                raise AfterCutError(str(error)) from error

    def with_sizes(self, graph: OperatorGraph) -> OperatorGraph:
        """A probe checks only the sizes that it guessed, since it may round otherwise than the whole program."""

        def is_given(op: Op) -> bool:
            return isinstance(op.primitive, HostRead) and op.primitive.kernel.key not in self._guessed

        graph = replace(graph, sizes=tuple(self.sizes.values()))
        if PROBE in self._feeds:
            return replace(graph, ops=tuple(op for op in graph.ops if not is_given(op)), is_probe=True)
        return replace(graph, notes=(*graph.notes, *self._notes()))

    def _notes(self) -> Iterator[str]:
        sizes = list(self.sizes.values())
        has_bounds = any(size.missing for size in sizes)
        for pattern in self._graph.options["bounds"] if has_bounds or not sizes else ():
            if not any(matches(size.node, pattern) for size in sizes):
                names = listed(dict.fromkeys(size.node for size in sizes), _SHOWN)
                raise Error(f"no size that depends on data matches the bound {pattern!r}; the model has: {names}")
        if sizes:
            yield (
                f"Shapes depend on data, so the program is cut where the host reads a size: {_listed(sizes)}. Each cut "
                "costs a round trip to the host, and compiling for a new size is not counted. A real IPU needs padded "
                "shapes instead."
            )
        if has_bounds:
            yield "Those sizes are bounds, as in a padded program. For others give inputs, or --bound NODE=N."

    def _found(self, size: Size, view: View, most: int | None) -> Size:
        given = self._feeds.get(size.key)
        if given is not None and (given.size, given.dtype) == (view.size, view.dtype):
            value = given.reshape(view.shape)
            self._guesser.settle(view, value)
        elif not (missing := self._guesser.missing_input(view)):
            self._guessed.add(size.key)
            value = self._guesser.guess(view)
        elif (bound := self._bound(size.node, most)) is not None:
            value = np.full(view.shape, size.number < bound if view.dtype == BOOL else bound).astype(view.dtype)
            return size._replace(value=value, missing=missing)
        else:
            what = "for how many trips it holds" if view.dtype == BOOL else "its size"
            raise MissingInputError(
                f"a shape depends on a value that {size.node} gives; give the input {missing}, or say {what} "
                f"with --bound {size.node}=N (in Python, bounds=)"
            )
        self._graph.deciding[size.key] = value.reshape(-1)
        return size._replace(value=value)

    def _bound(self, node: str, most: int | None) -> int | None:
        """Of the patterns that match, the last decides."""
        stated = [int(bound) for pattern, bound in self._graph.options["bounds"].items() if matches(node, pattern)]
        return min([*stated[-1:], *([] if most is None else [most])], default=None)


def _listed(sizes: list[Size]) -> str:
    counts, last = Counter(size.node for size in sizes), {size.node: size.value for size in sizes}
    words = [
        f"{node} ({count:,} times)" if count > 1 else f"{node} = {last[node].squeeze().tolist()!s:.40}"
        for node, count in counts.items()
    ]
    return listed(words, _SHOWN)
