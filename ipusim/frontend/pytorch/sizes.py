"""Which axes of the inputs are symbolic, and for which of their sizes a trace holds."""

import contextlib
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn
from torch.utils._sympy.functions import Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ipusim.errors import Error
from ipusim.frontend.onnx.hints import Hints

#: For each input, the names of its symbolic axes.
Axes = Mapping[str, Mapping[int, str]]
_Ranges = dict[sympy.Symbol, ValueRanges]

#: PyTorch takes shortcuts for an axis of 1, so a symbolic one is traced with at least this size.
TRACED_SIZE = 2
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)
_SEQUENCE_RANK = 3
_SEQUENCE_LAYERS = (
    *(nn.RNNBase, nn.MultiheadAttention, nn.Transformer),
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.TransformerDecoder, nn.TransformerDecoderLayer),
)


def batch_axes(module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Axes:
    """The first axis of the first input, and of each other that is as long.

    PyTorch's own recurrent and attention layers have it second in their states, and without `batch_first` in their
    sequences too. They share an attention mask among the samples.
    """
    axes = {name: 0 for name, tensor in inputs.items() if tensor.ndim}
    if isinstance(module, _SEQUENCE_LAYERS):
        is_first = next((each.batch_first for each in module.modules() if hasattr(each, "batch_first")), True)
        axes = {
            name: int(name.startswith("hx") or (inputs[name].ndim == _SEQUENCE_RANK and not is_first))
            for name in axes
            if "padding" in name or not name.endswith("mask")
        }
    sizes = {name: inputs[name].shape[axis] for name, axis in axes.items() if axis < inputs[name].ndim}
    return {name: {axes[name]: "batch"} for name, size in sizes.items() if size == next(iter(sizes.values()))}


def checked_axes(axes: Axes, inputs: Mapping[str, torch.Tensor]) -> Axes:
    if not isinstance(axes, Mapping) or not all(isinstance(each, Mapping) for each in axes.values()):
        raise Error(f"dynamic_axes gives each input's axes a name, as in {{'x': {{0: 'batch'}}}}, not {axes!r:.80}")
    sizes: dict[str, int] = {}
    for name, own in axes.items():
        if name not in inputs:
            raise Error(f"the example has no input called {name}; its inputs are: {', '.join(inputs) or 'none'}")
        shape = inputs[name].shape
        for axis, dimension in own.items():
            if not isinstance(axis, numbers.Integral) or not -len(shape) <= axis < len(shape):
                raise Error(f"the input {name} has the shape {list(shape)}, and so no axis {axis!r}")
            if not isinstance(dimension, str) or not dimension:
                raise Error(f"axis {axis} of {name} needs a name, such as 'batch', not {dimension!r}")
            if sizes.setdefault(dimension, shape[axis]) != shape[axis]:
                raise Error(f"the dimension {dimension} is both {sizes[dimension]} and {shape[axis]} in the example")
    return {name: {axis % inputs[name].ndim: each for axis, each in own.items()} for name, own in axes.items()}


class Conditions(torch.overrides.TorchFunctionMode):
    """Collects what the module's own code finds out about symbolic sizes.

    PyTorch's guards mix that with its operators' shortcuts for a size of 1, which change no result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: list[sympy.Basic] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        decide, home = torch.SymBool.__bool__, Path(torch.__file__).parent

        def noted(condition: torch.SymBool) -> bool:
            holds: bool = decide(condition)
            # No frame may be kept. It would hold tensors, and the trace loses a new tensor that has another owner.
            if not Path(sys._getframe(1).f_code.co_filename).is_relative_to(home):
                self.found.append(condition.node.expr if holds else sympy.Not(condition.node.expr))
            return holds

        torch.SymBool.__bool__ = noted
        try:
            with self:
                yield
        finally:
            torch.SymBool.__bool__ = decide

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The trace assumes that a symbolic axis stays. Dynamo, which reads the branches of torch.cond, cannot note it.
        if not torch.compiler.is_dynamo_compiling() and function in _SQUEEZES:
            x = args[0] if args else kwargs["input"]
            given = args[1:] or [kwargs.get("dim", range(x.ndim))]
            axes = given[0] if isinstance(given[0], Sequence) else given
            sizes = (x.shape[axis] for axis in axes if x.ndim)
            self.found += (sympy.Ne(size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt))
        return function(*args, **kwargs)


def size_hints(
    program: torch.export.ExportedProgram, inputs: Mapping[str, torch.Tensor], axes: Axes, conditions: Conditions
) -> Hints:
    """The exporter drops the trace's guards. So each must hold over a whole range of sizes, which the model keeps."""
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    shapes = dict(zip(inputs, (traced[name].shape for name in program.graph_signature.user_inputs), strict=True))
    places = [(name, axis, dimension) for name, own in axes.items() for axis, dimension in own.items()]
    sizes = {dimension: inputs[name].shape[axis] for name, axis, dimension in places}
    symbols = {dimension: sympy.Symbol(dimension, integer=True, nonnegative=True) for dimension in sizes}
    ranges = dict.fromkeys(symbols.values(), ValueRanges(TRACED_SIZE, sympy.oo) & ValueRanges.unknown_int())
    named: dict[sympy.Symbol, sympy.Symbol] = {}
    environment = None
    for name, axis, dimension in places:
        size, symbol = shapes[name][axis], symbols[dimension]
        if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
            raise Error(f"the module needs axis {axis} of {name} to be {size}, so it cannot be {dimension}")
        if named.setdefault(size.node.expr, symbol) != symbol:
            raise Error(f"the module needs {dimension} and {named[size.node.expr]} to be equal; give them one name")
        environment = size.node.shape_env
        ranges[symbol] &= environment.var_to_range[size.node.expr]
    if environment is None:
        return Hints()

    def in_names(condition: sympy.Basic) -> sympy.Basic:
        return environment.replace(condition).xreplace(named)

    for each in environment.guards:
        if not _always_holds(guard := in_names(each.expr), ranges):
            guard, ranges = _unclamped(guard, ranges, sizes)
        if not _always_holds(guard, ranges):
            raise Error(f"the module works as traced only if {guard}, so those dimensions cannot be symbolic")
    own = [each for each in map(in_names, conditions.found) if each.free_symbols <= ranges.keys()]
    least, most = {}, {}
    for dimension, symbol in symbols.items():
        lower, upper = ranges[symbol].lower, ranges[symbol].upper
        wider = ranges | {symbol: ValueRanges(1, upper)}
        if lower == TRACED_SIZE and all(_always_holds(each, wider) for each in own if symbol in each.free_symbols):
            ranges = wider
        least[dimension] = int(ranges[symbol].lower)
        if isinstance(upper, sympy.Integer):
            most[dimension] = int(upper)
    for dimension, size in sizes.items():
        if size < least[dimension] or least[dimension] == most.get(dimension):
            raise Error(f"the module treats a {dimension} of {size} as a case of its own, so it cannot be symbolic")
    return Hints(sizes, least, most)


def _unclamped(guard: sympy.Basic, ranges: _Ranges, sizes: Mapping[str, int]) -> tuple[sympy.Basic, _Ranges]:
    """A slice such as `positions[:tokens]` has the length min(512, tokens). That is `tokens`, in a smaller range."""
    for clamp in guard.atoms(Min):
        limit, *others = sorted(clamp.args, key=lambda term: not term.is_Integer)
        if limit.is_Integer and len(others) == 1 and (size := others[0]) in ranges and sizes[size.name] <= limit:
            guard, ranges = guard.xreplace({clamp: size}), ranges | {size: ranges[size] & ValueRanges(0, limit)}
    return guard, ranges


def _always_holds(condition: sympy.Basic, ranges: _Ranges) -> bool:
    return condition.free_symbols <= ranges.keys() and bound_sympy(condition, ranges).lower is sympy.true
