"""Finds the sizes that depend on data, by running as much of a model as can be compiled without them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error, OtherSizesError, RunError
from ipusim.ir.sizes import PROBING
from ipusim.sessions.carrying import Carrier
from ipusim.sessions.compiler import Compiled
from ipusim.sessions.runner import Runner
from ipusim.sessions.sources import Source

R = TypeVar("R")
Sizes = dict[str, Array]


class _Found(NamedTuple):
    """A whole program, and the feeds that its sizes were found for."""

    compiled: Compiled
    feeds: Mapping[str, Array]


class Sizer:
    """A run that meets another size than it was compiled for stops there, and leaves the tiles as it found them."""

    def __init__(self, source: Source, runner: Runner, carrier: Carrier) -> None:
        self._source, self._runner, self._carrier = source, runner, carrier
        self._last: _Found | None = None

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        """The program for the sizes that these feeds give or, unless they are all there, for their bounds."""
        return self._runner.compile(self.with_sizes(feeds))

    def with_sizes(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        shaped = self._carrier.with_shapes(feeds)
        if not all(spec.optional or name in feeds for name, spec in self._source.inputs.items()):
            return shaped
        if self._last and _are_same(self._last.feeds, feeds):
            return shaped | _sizes_of(self._last.compiled)
        return shaped | self._search(feeds, {}, _sizes_of)

    def run(self, feeds: Mapping[str, Array], run: Callable[[Compiled], R]) -> R:
        """Calls `run` with whole programs, until one has the right sizes. It begins with those of the last run."""
        if self._last:
            shaped = self._carrier.with_shapes(feeds) | (sizes := _sizes_of(self._last.compiled))
            if self._last.compiled.suits(self._runner.compiler.shapes(shaped), shaped):
                try:
                    return self._search(feeds, sizes, run)
                except RunError:
                    raise
                except Error:  # It may follow from a wrong size. If not, it comes again.
                    pass
        return self._search(feeds, {}, run)

    def _search(self, feeds: Mapping[str, Array], sizes: Sizes, run: Callable[[Compiled], R]) -> R:
        shaped, tried = self._carrier.with_shapes(feeds), set[frozenset[tuple[str, bytes]]]()
        while (key := frozenset((name, value.tobytes()) for name, value in sizes.items())) not in tried:
            tried.add(key)
            compiled = self._runner.compile({**shaped, **sizes, **PROBING})
            try:
                if compiled.is_partial:
                    self._runner.run(compiled, self._carrier.as_inputs(compiled, feeds))
                result = run(compiled)
            except OtherSizesError as error:
                sizes = _corrected(compiled, error.args[0])
                continue
            if compiled.sizes:
                self._last = _Found(compiled, {name: value.copy() for name, value in feeds.items()})
            return result
        raise Error(
            "a size that depends on data lies on the edge of a rounding: the programs for its neighbouring values "
            "each give another one. Change the input, the precision or the number of tiles a little"
        )


def _sizes_of(compiled: Compiled) -> Sizes:
    return {size.key: size.value.reshape(-1) for size in compiled.sizes if size.value is not None}


def _corrected(compiled: Compiled, read: Sizes) -> Sizes:
    """The sizes before those that were read have held. Later ones are found anew, unless they look like twins."""
    sizes = _sizes_of(compiled)
    for position, (key, old) in enumerate(items := list(sizes.items())):
        if key in read:
            later = () if compiled.is_partial else items[position:]
            twins = [name for name, value in later if value.dtype == old.dtype and np.array_equal(value, old)]
            return dict(items[:position]) | dict.fromkeys(twins, read[key]) | read
    return sizes | read


def _are_same(these: Mapping[str, Array], those: Mapping[str, Array]) -> bool:
    return these.keys() == those.keys() and all(np.array_equal(these[name], those[name]) for name in these)
