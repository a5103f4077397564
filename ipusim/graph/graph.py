"""The graph: the variables, inputs, outputs and program of one computation on one target."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ipusim.dtypes import FLOAT16, FLOAT32, Array, DType, Shape, element_type
from ipusim.errors import Error
from ipusim.graph.compute_set import ComputeSet, Origin
from ipusim.graph.deployment import Deployment
from ipusim.graph.mappings import Mappings
from ipusim.graph.programs import Execute, Program, Sequence
from ipusim.graph.recipes import Recipes
from ipusim.graph.tensor import Axes, Tensor, integers
from ipusim.kernels.expr import literal
from ipusim.kernels.rounding import Rounding
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import blocked, ceil_div, from_owners
from ipusim.layout.views import Fill, Variable, View, check_size
from ipusim.targets import Target, load_target

Loader = Callable[[], Array]


def _float_option(name: str, value: str) -> DType:
    if value not in ("float32", "float16"):
        raise Error(f"{name} must be float32 or float16, not {value!r}")
    return np.dtype(value)


class Graph:
    """A computation on tiles. `ipusim.ops` adds to its program, and a `Session` runs it.

    With `precision="float16"`, float32 tensors are stored in half precision but keep their declared type.
    With `spread`, even the smallest tensors are mapped over many tiles.
    A matmul or convolution may use `memory_proportion` of the tile memory that the weights leave.
    `fuse` joins chains of maps, and `in_place` lets a map overwrite an operand that nothing needs afterwards.
    `fold_batch_norm` merges an ONNX model's BatchNormalization into the weights of the convolution before it.
    `half_overflow` and `stochastic_rounding` say how results are rounded to float16.

    A graph is written for the tiles of one chip. `ipus`, `pins`, `micro_batches`, `replicas` and `recompute` tell the
    scheduler how to spread it over several.
    """

    def __init__(
        self,
        target: str | os.PathLike[str] | Target = "gc200",
        *,
        tiles: int | None = None,
        precision: str | None = None,
        partials: str = "float32",
        spread: bool = False,
        memory_proportion: float = 0.6,
        seed: int = 0,
        fuse: bool = False,
        in_place: bool = False,
        fold_batch_norm: bool = True,
        half_overflow: str = "inf",
        stochastic_rounding: bool = False,
        ipus: int | Literal["auto"] = 1,
        pins: Mapping[str, int] | None = None,
        micro_batches: int = 1,
        replicas: int = 1,
        recompute: bool = False,
    ) -> None:
        self.target = target if isinstance(target, Target) and tiles is None else load_target(target, tiles=tiles)
        self.precision = _float_option("precision", precision or "float32")
        self.partials = _float_option("partials", partials)
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise Error(f"the seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
        if not isinstance(memory_proportion, int | float) or not 0 <= memory_proportion <= 1:
            raise Error(f"the memory proportion must be a number from 0 to 1, not {memory_proportion!r}")
        self.memory_proportion = memory_proportion
        self.spread = spread
        self.seed = seed
        self.fuse, self.in_place, self.fold_batch_norm = fuse, in_place, fold_batch_norm
        self.rounding = Rounding(half_overflow, bool(stochastic_rounding), int(seed))
        self.deployment = Deployment(ipus, {} if pins is None else pins, micro_batches, replicas, bool(recompute))
        #: With `ipus="auto"`, the deployment is the first guess of a search.
        self.seeks_chips = ipus == "auto"
        self.program = Sequence()
        self.inputs: dict[str, Variable] = {}
        self.defaults: dict[str, float] = {}
        self.outputs: dict[str, View] = {}
        #: Where a batch runs in parts, the graph is for one. These inputs are cut along their first axis, and these
        #: variables add up a term from each part.
        self.split_inputs: set[str] = set()
        self.totals: list[Variable] = []
        self.mappings = Mappings(self.target, spread=spread)
        self.constants: set[Variable] = set()
        #: How to get the first value of each constant and of each variable that stays on the tiles between runs.
        self.loaders: dict[Variable, Loader] = {}
        self.recipes = Recipes()
        #: Bytes of each tile that resident data is expected to take, which the planners leave free.
        self.reserved_bytes = 0
        self.weights_bytes = 0
        self._current = self.program
        self._origin: Origin | None = None
        self._numbers = itertools.count()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that make a graph like this one, beside the target."""
        names = ("spread", "memory_proportion", "seed", "fuse", "in_place", "fold_batch_norm")
        return {
            "precision": self.precision.name,
            "partials": self.partials.name,
            "half_overflow": self.rounding.overflow,
            "stochastic_rounding": self.rounding.is_stochastic,
            **{name: getattr(self, name) for name in names},
            **vars(self.deployment),
        }

    def empty_copy(self, **changes: Any) -> Graph:
        """A new graph with the same target and, but for `changes`, the same options."""
        return Graph(self.target, **self.options | changes)

    def extended(self, extend: Callable[[], None]) -> Graph:
        """A graph with the work, inputs and outputs that `extend` adds. This one keeps its own."""
        own = self.inputs, self.defaults, self.outputs
        self.inputs, self.defaults, self.outputs = dict(self.inputs), dict(self.defaults), dict(self.outputs)
        try:
            with self.record() as added:
                extend()
            result = copy.copy(self)
        finally:
            self.inputs, self.defaults, self.outputs = own
        result.program = Sequence(self.program, added)
        return result

    def reserve(self, size_bytes: int) -> None:
        """Tells the planners of resident data, which they expect to lie evenly on the tiles of all chips."""
        self.weights_bytes += size_bytes
        if self.seeks_chips:
            self.deployment = self.deployment.first_guess(self.weights_bytes / self.target.memory_bytes)
        self.reserved_bytes = self.weights_bytes // (self.target.tiles * self.deployment.chips)

    def whole_shape(self, name: str) -> Shape:
        """The shape in which the host gives an input."""
        shape = self.inputs[name].shape
        return (shape[0] * self.deployment.parts, *shape[1:]) if name in self.split_inputs else shape

    def storage_of(self, dtype: DType) -> DType:
        return self.precision if dtype == FLOAT32 else dtype

    def variable(
        self,
        shape: Axes,
        dtype: DTypeLike = "float32",
        name: str | None = None,
        *,
        initial: ArrayLike | None = None,
        full_precision: bool = False,
    ) -> Tensor:
        """Adds a variable. It is zero at the start of each run, unless it has an `initial` value: then it stays on
        the tiles, and each run finds what the last one left. `full_precision` exempts it from the graph's precision.
        """
        sizes, element, number = _checked_shape(shape), element_type(dtype), next(self._numbers)
        storage = element if full_precision else self.storage_of(element)
        name = name or self.scope_name or f"variable{number}"
        variable = Variable(number, name, sizes, element, storage)
        if initial is not None:
            try:
                value = np.broadcast_to(np.array(initial, element), sizes)
            except (ValueError, TypeError, OverflowError) as error:
                raise Error(f"the initial value of {name} is not {element}{list(sizes)}: {error}") from None
            self.loaders[variable] = lambda: value
        return Tensor(self, View.of(variable))

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """Adds a constant. Python floats are float32."""
        array = np.array(value, dtype)
        if dtype is None and array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(FLOAT32)
        tensor = self.lazy_constant(array.shape, array.dtype, lambda: array, name)
        self.recipes.note_known(tensor.view, array)
        return tensor

    def lazy_constant(
        self, shape: Axes, dtype: DTypeLike, load: Loader, name: str | None = None, *, full_precision: bool = False
    ) -> Tensor:
        """Adds a constant whose value is read only when it is put on the tiles, so never by an estimate."""
        tensor = self.lazy_variable(shape, dtype, load, name, full_precision=full_precision)
        self.constants.update(tensor.view.variables)
        return tensor

    def lazy_variable(
        self, shape: Axes, dtype: DTypeLike, load: Loader, name: str | None = None, *, full_precision: bool = False
    ) -> Tensor:
        """Adds a variable that stays on the tiles, whose initial value is read only when it is put there."""
        tensor = self.variable(shape, dtype, name, full_precision=full_precision)
        self.loaders.update(dict.fromkeys(tensor.view.variables, load))
        return tensor

    def full(self, shape: Axes, value: object, dtype: DTypeLike = "float32") -> Tensor:
        """A read-only tensor of one value. Like padding, it takes no memory."""
        element = element_type(dtype)
        literal(value, element)  # refuses what is no such number
        return Tensor(self, View.full(_checked_shape(shape), value, element))

    def input(self, name: str, shape: Axes, dtype: DTypeLike = "float32", *, default: float | None = None) -> Tensor:
        """Adds a variable that the host fills before each run: with `default` throughout, if it is not fed."""
        if name in self.inputs:
            raise Error(f"the graph already has an input called {name}")
        tensor = self.variable(shape, dtype, name)
        if default is not None:
            self.defaults[name] = default
        self.inputs[name] = tensor.view.whole or Variable(-1, name, tensor.shape, tensor.dtype, tensor.dtype)
        return tensor

    def batch_input(self, name: str, shape: Axes, dtype: DTypeLike, *, default: float | None = None) -> Tensor:
        """As `input`, for one part of an input whose first axis is the batch."""
        tensor = self.input(name, shape, dtype, default=default)
        if self.deployment.parts > 1:
            if not tensor.ndim:
                raise Error(f"{name} has no batch axis to share out among micro-batches or replicas")
            self.split_inputs.add(name)
        return tensor

    def output(self, name: str, tensor: Tensor) -> None:
        """Has the host read a tensor after each run."""
        self.check(tensor)
        if name in self.outputs:
            raise Error(f"the graph already has an output called {name}")
        self.outputs[name] = tensor.view

    def map_linearly(self, tensor: Tensor) -> None:
        """Gives each tile one interval of the tensor."""
        self._assign(tensor, self.mappings.linear(tensor.shape, tensor.view.storage))

    def map_blocked(self, tensor: Tensor, grid: Axes) -> None:
        """Cuts each axis into so many parts, and gives the blocks to tiles in row-major order."""
        parts = integers(grid, "a grid's sizes")
        if len(parts) != tensor.ndim or min(parts, default=1) < 1:
            raise Error(f"a grid for {tensor.shape} needs {tensor.ndim} sizes of 1 or more, not {parts}")
        self._assign(tensor, blocked(tensor.shape, tuple(map(ceil_div, tensor.shape, parts))))

    def set_tile_mapping(self, tensor: Tensor, tiles: ArrayLike) -> None:
        """Maps a tensor, or any view of one, to one tile or by an array of tiles that broadcasts to its shape."""
        owners = np.asarray(tiles)
        if owners.dtype.kind not in "iu" or owners.min(initial=0) < 0:
            raise Error("tiles are whole numbers from 0")
        stretched = View.of(Variable(-1, "tiles", owners.shape, owners.dtype, owners.dtype))
        stretched = Tensor(self, stretched).broadcast_to(tensor.shape).view
        self._assign(tensor, stretched.push(lambda _: from_owners(owners)))

    def _assign(self, tensor: Tensor, table: Boxes) -> None:
        self.check(tensor)
        if (last := table.label.max(initial=0)) >= self.target.tiles:
            raise Error(f"the mapping uses tile {last}, but the graph's tiles are 0 to {self.target.tiles - 1}")
        self.mappings.assign(tensor.view, table)

    def compute_set(self, name: str = "compute set", *, type: str = "ComputeSet") -> ComputeSet:
        """Makes an empty compute set. It runs wherever a program has an `Execute` of it."""
        return ComputeSet(self, name, self.origin(name, type))

    def add(self, *programs: Program) -> None:
        """Appends to the graph's program, or to the one being recorded."""
        for program in programs:
            if isinstance(program, Execute) and program.compute_set.graph is not self:
                raise Error(f"the compute set {program.compute_set.name} belongs to another graph")
        self._current.add(*programs)

    @contextlib.contextmanager
    def record(self) -> Iterator[Sequence]:
        """Collects what is added inside the block in a new `Sequence`, such as the body of a `Repeat`."""
        outer, self._current = self._current, Sequence()
        try:
            yield self._current
        finally:
            self._current = outer

    def scope(self, name: str, type: str = "Scope") -> contextlib.AbstractContextManager[None]:
        """Puts the work added inside the block in one row of the profile. The outermost scope names it."""
        return self.attributed(self.origin(name, type))

    def next_number(self) -> int:
        """A number above the index of every variable so far, and below that of every later one."""
        return next(self._numbers)

    def origin(self, name: str = "", type: str = "") -> Origin:
        """The row that work goes to now, or else a new one."""
        return self._origin or Origin(name, type, next(self._numbers))

    @contextlib.contextmanager
    def attributed(self, origin: Origin | None) -> Iterator[None]:
        """Puts the work added inside the block in this row, whatever scope is open. None closes the scopes."""
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    @property
    def scope_name(self) -> str | None:
        return self._origin.name if self._origin else None

    def check(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise Error(f"expected a tensor, not a {type(tensor).__name__}; Graph.constant makes one from an array")
            if tensor.graph is not self:
                raise Error(f"{tensor} belongs to another graph")

    def scalar(self, tensor: Tensor) -> Array | None:
        """The value of a tensor that is one known number throughout. A map holds it in its code, unrounded."""
        sources = {part.source for part in tensor.view.parts}
        if len(sources) != 1:
            return None
        (source,) = sources
        value = source.value if isinstance(source, Fill) else self.recipes.known.get(source)
        if value is None or value.size != 1:
            return None
        # Exporters write float32's limit for "as far as a finite number goes", as in an attention mask.
        if self.precision == FLOAT16 and value.dtype == FLOAT32 and abs(value) == np.finfo(FLOAT32).max:
            return np.sign(value) * np.finfo(FLOAT16).max
        return value


def _checked_shape(shape: Axes) -> Shape:
    sizes = integers(shape, "sizes")
    if min(sizes, default=0) < 0:
        raise Error(f"shape {sizes} has a negative size")
    check_size(sizes)
    return sizes
