"""Finds the program for sizes that depend on data: it is compiled for likely ones, and the tiles correct them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import AfterCutError, Error, OtherSizeError, RunError, WindowError
from ipusim.ir.sizes import CLAMPING, PROBE
from ipusim.sessions.carrying import Carrier
from ipusim.sessions.compiler import Compiled
from ipusim.sessions.runner import Runner

R = TypeVar("R")
Sizes = dict[str, Array]

_CLAMPED: Sizes = {CLAMPING: np.array(True)}


class Sizer:
    """A run that meets another size than it was compiled for stops there, and leaves the tiles as it found them."""

    def __init__(self, runner: Runner, carrier: Carrier) -> None:
        self._runner, self._carrier = runner, carrier
        #: The feeds of the last program with sizes, and those.
        self._last: tuple[Mapping[str, Array], Sizes] | None = None

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        """The program for the sizes that these feeds give or, where an input is missing, for their bounds."""
        return self._noted(self._runner.compile(self.with_sizes(feeds)), feeds)

    def with_sizes(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        known = self._last[1] if self._last and _are_same(self._last[0], feeds) else {}
        return self._carrier.with_shapes(feeds) | known

    def run(self, feeds: Mapping[str, Array], run: Callable[[Compiled], R]) -> R:
        """Calls `run` with programs until one has the right sizes."""
        shaped = self._carrier.with_shapes(feeds)
        with contextlib.suppress(WindowError):
            return self._run(feeds, shaped, run)
        return self._run(feeds, shaped | _CLAMPED, run)

    def _run(self, feeds: Mapping[str, Array], shaped: dict[str, Array], run: Callable[[Compiled], R]) -> R:
        """Each attempt corrects the first wrong size, so it gets further through the program than the last."""
        read, tried, is_confirmed = Sizes(), set[tuple[bytes, ...]](), False
        while True:
            compiled = None
            try:
                compiled = self._runner.compile(shaped | self._likely(shaped, read) | read)
                result = run(compiled)
            except OtherSizeError as error:
                assert compiled
                read, is_confirmed = _corrected(compiled, *error.args), False
                if (state := tuple(value.tobytes() for value in read.values())) in tried:
                    raise Error(
                        "a size that depends on data lies on the edge of a rounding: the programs for its neighbouring "
                        "values each give another one. Change the input, the precision or the number of tiles a little"
                    ) from None
                tried.add(state)
            except Error as error:
                # A wrong size may be why a node or the labels are refused, or why the program does not fit.
                is_open = _sizes_of(compiled).keys() - read.keys() if compiled else isinstance(error, AfterCutError)
                if is_confirmed or not is_open or isinstance(error, RunError):
                    raise
                read, is_confirmed = self._probed(feeds, shaped, read), True
            else:
                self._noted(compiled, feeds)
                return result

    def _probed(self, feeds: Mapping[str, Array], shaped: dict[str, Array], read: Sizes) -> Sizes:
        """All the sizes, from programs that compute nothing else."""
        while True:
            probe = self._runner.compile({**shaped, PROBE: np.array(True), **read})
            try:
                self._runner.run(probe, self._carrier.as_inputs(probe, feeds))
            except OtherSizeError as error:
                read = _corrected(probe, *error.args)
            else:
                return _sizes_of(probe)

    def _likely(self, feeds: Mapping[str, Array], read: Sizes) -> Sizes:
        """The sizes of the latest program at hand that agrees with those which were read."""
        compiler = self._runner.compiler
        for compiled in filter(_sizes_of, compiler.programs):
            if compiled.suits(compiler.shapes(feeds), {**feeds, **_sizes_of(compiled), **read}):
                return _sizes_of(compiled)
        return {}

    def _noted(self, compiled: Compiled, feeds: Mapping[str, Array]) -> Compiled:
        if sizes := _sizes_of(compiled):
            clamping = _CLAMPED if CLAMPING in compiled.graph.deciding else {}
            self._last = {name: value.copy() for name, value in feeds.items()}, sizes | clamping
        return compiled


def _sizes_of(compiled: Compiled) -> Sizes:
    return {size.key: size.value.reshape(-1) for size in compiled.sizes if not size.missing}


def _corrected(compiled: Compiled, key: str, value: Array) -> Sizes:
    """The sizes before the one that was read have held, and the later ones are open again."""
    sizes = _sizes_of(compiled)
    return {name: sizes[name] for name in [*sizes][: [*sizes, key].index(key)]} | {key: value}


def _are_same(these: Mapping[str, Array], those: Mapping[str, Array]) -> bool:
    return these.keys() == those.keys() and all(np.array_equal(these[name], those[name]) for name in these)
