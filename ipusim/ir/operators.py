"""The operator graph as plain data. A value is a `Variable`, and an op reads and writes views of values."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Shape
from ipusim.ir.sizes import CLAMPING, PROBE, Size
from ipusim.layout.boxes import Boxes
from ipusim.layout.cuts import Cut
from ipusim.layout.views import Variable, View
from ipusim.support.patterns import matches

Loader = Callable[[], Array]
#: An axis of an op's results, and the axis of each input that runs along it. None is for one that is read whole.
Lane = tuple[int, tuple[int | None, ...]]
#: The reduction that combines the chips' results, if they are terms; and the axis of each input and then each output.
PositionalLane = tuple[str, tuple[int | None, ...]]
Pass = Literal["forward", "backward", "recompute", "optimizer"]


@dataclass(frozen=True)
class Origin:
    """The node that an op came from, which is its row of the profile. `number` keeps rows of one name apart."""

    name: str
    type: str
    number: int
    #: The nodes of an idiom that are joined in this row, and the one of them that a product came from.
    joined: tuple[str, ...] = field(default=(), compare=False)
    part: str = field(default="", compare=False)
    pass_name: Pass = "forward"
    #: If the row is further work for a node, or for a weight that a node reads: that node's name.
    owner: str = field(default="", compare=False)
    #: On the compute sets of a product: its name and its split, as `--split` takes them.
    plan: tuple[str, str] | None = field(default=None, compare=False)

    @property
    def node(self) -> str:
        return self.owner or self.name

    def further(self, name: str, type: str) -> Origin:
        """The row of further work for the same node, in the same pass."""
        return Origin(name, type, self.number, pass_name=self.pass_name, owner=self.node)

    def renamed(self, name_suffix: str, type_suffix: str, pass_name: Pass | None = None) -> Origin:
        """As `further`, for a row that is called after this one."""
        name, part = self.name + name_suffix, self.part and self.part + name_suffix
        kind = self.type + type_suffix
        return Origin(name, kind, self.number, (), part, pass_name or self.pass_name, self.node, self.plan)

    def answers_to(self, pattern: str) -> bool:
        """A piece or a collective answers to the name of its node too, and an idiom to that of each of its nodes."""
        return any(matches(name, pattern) for name in self._names)

    @functools.cached_property
    def _names(self) -> set[str]:
        return {self.name, whole_name(self.name), *self.joined}

    def pin(self, pins: Mapping[str, int]) -> int | None:
        """Of the patterns that it answers to, the last decides."""
        return next((chip for pattern, chip in reversed([*pins.items()]) if self.answers_to(pattern)), None)

    @property
    def product(self) -> str:
        """What its matmuls and convolutions are called."""
        return self.part or self.name

    def has_product(self, pattern: str) -> bool:
        """A pattern reaches the backward pass only if it ends as those names do."""
        if self.type.endswith("Grad") != pattern.endswith(".grad") and pattern != self.product:
            return False
        return matches(self.product, pattern) or matches(whole_name(self.product), pattern)


def whole_name(name: str) -> str:
    """Without the label of a piece, a collective or a cut."""
    return re.split(r" \((?:piece |all-|reduce-scatter|own share|host read)", name)[0]


class Result(NamedTuple):
    """A `wide` result stays float32 in half precision."""

    shape: Shape
    dtype: DType
    wide: bool = False


@dataclass(frozen=True, eq=False)
class Primitive:
    """What an op does. Subclasses are frozen dataclasses of its parameters.

    `gradient` and `emit` also get the keyword `bodies`, if the op has any.
    """

    #: Whether its results are constants if its inputs are.
    is_pure: ClassVar[bool] = True
    #: Whether it may name tiles, and so needs all of the target's.
    names_tiles: ClassVar[bool] = False
    #: Whether users can choose how it is split over tiles.
    has_plans: ClassVar[bool] = False
    #: Whether each element of its result follows from the same element of each input, and from no other.
    is_elementwise: ClassVar[bool] = False
    #: Why a shape cannot depend on its results, if it cannot.
    why_not_static: ClassVar[str] = ""

    @property
    def is_transparent(self) -> bool:
        """Whether the ops of its body stand for its results, so that gradients go through those."""
        return False

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__name__).lower()

    @property
    def code(self) -> object:
        """Equal for primitives whose vertices are the same code with other parameters."""
        return type(self)

    def sources(self, op: Op) -> Iterable[Variable]:
        """The variables that its results follow from."""
        return op.reads

    def results(self, *inputs: Any, **keywords: Any) -> Result | tuple[Result, ...]:
        """Takes the input tensors, and checks them."""
        raise NotImplementedError

    def lanes(self, *inputs: Any) -> Iterable[Lane]:
        """Takes the input tensors. For an op that is not elementwise, the axes along which it works independently."""
        return ()

    def reductions(self, *inputs: Any) -> Iterable[tuple[str, tuple[int | None, ...]]]:
        """As `lanes`, for the axes that it reduces. In place of the result's axis, each has its operation."""
        return ()

    def positional_lanes(self, *inputs: Any) -> Iterable[PositionalLane]:
        """The axes along which chips can share its work if each knows which positions it has."""
        return ()

    def dealt(self, ranks: int, stride: int, first_input: Shape, /) -> Primitive:
        """The primitive for one of so many chips, among which its first input is shared with this stride."""
        return self

    def gradient(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes the result's gradient, the result, and then the inputs. Returns `Gradients`.

        With several results the first two are tuples, in which a gradient that is zero is None.
        """
        return NotImplemented

    def emit(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes an eager graph, the outputs and the inputs, and appends the compute sets that fill the outputs.

        It may instead return new tensors that take their place.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Op:
    """Its outputs are new values, unless it `overwrites` them. Ops in its `bodies` may read any earlier value."""

    primitive: Primitive
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin
    bodies: tuple[Ops, ...] = ()
    overwrites: bool = False
    is_backward: bool = False
    #: Whether the temporaries of its plan stay float32 in half precision.
    is_float32: bool = False

    @property
    def reads(self) -> list[Variable]:
        """The variables of its inputs, and those from outside that its bodies read."""
        own = [variable for view in self.inputs for variable in view.variables]
        return own + outside_reads(self.bodies) if self.bodies else own

    @property
    def writes(self) -> list[Variable]:
        """The variables of its outputs."""
        return [variable for view in self.outputs for variable in view.variables]

    def with_views(self, change: Callable[[View], View]) -> Op:
        """The op with each view changed, in its bodies too."""
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        bodies = tuple(tuple(op.with_views(change) for op in body) for body in self.bodies)
        return Op(
            self.primitive, inputs, outputs, self.origin, bodies, self.overwrites, self.is_backward, self.is_float32
        )

    def with_bodies(self, change: Callable[[Ops], Iterable[Op]]) -> Op:
        return replace(self, bodies=tuple(tuple(change(body)) for body in self.bodies)) if self.bodies else self


Ops = tuple[Op, ...]


def all_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """Each op, after those of its bodies."""
    for op in ops:
        for body in op.bodies:
            yield from all_ops(body)
        yield op


def outside_reads(bodies: Iterable[Iterable[Op]]) -> list[Variable]:
    """The variables that some bodies read and do not write."""
    ops = [op for body in bodies for op in all_ops(body)]
    written = {variable for op in ops for variable in op.writes}
    read = dict.fromkeys(variable for op in ops for view in op.inputs for variable in view.variables)
    return [variable for variable in read if variable not in written]


class HostInput(NamedTuple):
    """What the host writes before each run: `default` throughout, if it is not fed.

    Where a batch runs in parts, the graph is for one, and an input that holds the batch has a `cut`.
    """

    variable: Variable
    default: float | None = None
    cut: Cut | None = None


class Backward(NamedTuple):
    """A request for gradients."""

    #: The builder that the graph came from. It goes on, since a user's gradient may hold tensors of it.
    builder: Any
    #: Takes the builder, and appends the backward pass and what follows that.
    append: Callable[[Any], None]


class Residence(NamedTuple):
    """Where a program that is on the tiles has put things. A second one that shares its weights must keep to that."""

    #: By `Variable.likeness`.
    mappings: Mapping[Hashable, Boxes] = {}
    #: The same for what lies on just one chip; and by the name of each node, the chip on which it starts.
    chips: Mapping[Hashable, int] = {}


@dataclass(frozen=True, eq=False)
class OperatorGraph:
    ops: Ops = ()
    inputs: Mapping[str, HostInput] = field(default_factory=dict)
    outputs: Mapping[str, View] = field(default_factory=dict)
    #: The values that stay on the tiles between runs, each with how to get its first value. Ops may overwrite state.
    constants: Mapping[Variable, Loader] = field(default_factory=dict)
    state: Mapping[Variable, Loader] = field(default_factory=dict)
    #: The small constants whose values are at hand.
    known: Mapping[Variable, Array] = field(default_factory=dict)
    #: The variables that add up a term from each micro-batch and, where it says so, from each replica.
    totals: Mapping[Variable, bool] = field(default_factory=dict)
    #: The outputs that are joined from those of the chips of tensor parallelism.
    shared_outputs: Mapping[str, Cut] = field(default_factory=dict)
    #: The outputs that are joined from the parts', and the samples in all parts together.
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    samples: int = 0
    #: The inputs that have become state. Each part of the batch has a copy of its own.
    carried: Mapping[str, HostInput] = field(default_factory=dict)
    #: Remarks for the profile.
    notes: tuple[str, ...] = ()
    #: The model's own names for its values.
    names: Mapping[str, View] = field(default_factory=dict)
    #: The values of the inputs that a shape depends on.
    deciding: Mapping[str, Array] = field(default_factory=dict)
    #: The values that the tiles compute and that a shape depends on, in order.
    sizes: tuple[Size, ...] = ()
    #: Whether it only has the tiles find the sizes, and so has no outputs and changes no state.
    is_probe: bool = False
    #: The run-time checks that small inputs decide, each with a test of whether some feeds pass it.
    conditions: Mapping[Variable, Callable[[Mapping[str, Array]], bool]] = field(default_factory=dict)
    #: Whether the weights fill so much of several chips that cutting them finer saves chips.
    is_crowded: bool = False
    #: Whether a later program reads the weights with few rows, so that they must lie where they are multiplied.
    keeps_weights_still: bool = False
    #: The names of nodes that compute for some shapes of the inputs, though perhaps not for these.
    idle_nodes: tuple[str, ...] = ()
    residence: Residence = field(default_factory=Residence)
    #: Above the number of every variable and origin.
    next_number: int = 0
    backward: Backward | None = None

    @property
    def resident_bytes(self) -> int:
        """On the tiles."""
        return sum(variable.chip_bytes for variable in (*self.constants, *self.state) if not variable.is_offchip)

    @property
    def offchip_bytes(self) -> int:
        return sum(variable.chip_bytes for variable in (*self.constants, *self.state) if variable.is_offchip)

    def suits(self, feeds: Mapping[str, Array]) -> bool:
        """Whether the inputs that a shape depends on have the same values, and pass the conditions."""
        is_same = all(name in feeds and np.array_equal(feeds[name], value) for name, value in self.deciding.items())
        tests = (*self.conditions.values(), *(size.suits for size in self.sizes))
        is_same &= PROBE not in feeds and (CLAMPING in feeds) == (CLAMPING in self.deciding)
        return is_same and all(passes(feeds) for passes in tests)

    def with_variables(self, change: Callable[[Variable], Variable]) -> OperatorGraph:
        """The graph with another variable of the same shape in place of each."""
        changed = functools.cache(change)

        def view(old: View) -> View:
            return old.swapped({variable: changed(variable) for variable in old.variables})

        return replace(
            self,
            ops=tuple(op.with_views(view) for op in self.ops),
            inputs={name: each._replace(variable=changed(each.variable)) for name, each in self.inputs.items()},
            carried={name: each._replace(variable=changed(each.variable)) for name, each in self.carried.items()},
            outputs={name: view(old) for name, old in self.outputs.items()},
            constants={changed(variable): load for variable, load in self.constants.items()},
            state={changed(variable): load for variable, load in self.state.items()},
            known={changed(variable): value for variable, value in self.known.items()},
            totals={changed(variable): is_whole for variable, is_whole in self.totals.items()},
        )
