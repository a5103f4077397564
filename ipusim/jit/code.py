"""Writes a function as LLVM's text. Arithmetic on a `Value` appends the instruction that computes it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipusim.dtypes import BOOL, INT64, DType
from ipusim.jit import llvm

INT32 = np.dtype(np.int32)
_CACHED_FUNCTIONS = 4096
_FLOATS = {2: "half", 4: "float", 8: "double"}


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def type_text(dtype: DType, lanes: int = 1) -> str:
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(floats: str, signed: str, unsigned: str = "", *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.paired(other)[:: -1 if swap else 1]
        name = floats if a.is_float else signed if a.dtype.kind == "i" else unsigned or signed
        return a.code.value(f"{name} {a}, {b.name}", BOOL if "cmp" in name else a.dtype, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of so many lanes. Integers wrap, `/` truncates them, and bools are single bits."""

    code: Code
    name: str
    dtype: DType
    lanes: int = 1

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv", "udiv"), _operator("fdiv", "sdiv", "udiv", swap=True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt", "icmp ult"), _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt"), _operator("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")
    remainder = _operator("frem", "srem", "urem")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> Value:
        return self.code.value(f"fneg {self}", self.dtype, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name gives this type."""
        element = f"f{8 * self.dtype.itemsize}" if self.is_float else type_text(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, other: Operand) -> Value:
        """A number, or a scalar, in as many lanes."""
        return (
            other.splat(self.lanes) if isinstance(other, Value) else self.code.constant(other, self.dtype, self.lanes)
        )

    def paired(self, other: Operand) -> tuple[Value, Value]:
        other = self.like(other)
        return other.like(self), other

    def splat(self, lanes: int) -> Value:
        if lanes <= self.lanes:
            return self
        vector = type_text(self.dtype, lanes)
        first = self.code.value(f"insertelement {vector} poison, {self}, i64 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.code.value(f"extractelement {self}, i64 {lanes[0]}", self.dtype)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.code.value(f"shufflevector {self}, {self.type} poison, {mask}", self.dtype, len(lanes))

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """At least one of the two is a `Value`, and gives the type."""
        model = next(each for each in (if_true, if_false) if isinstance(each, Value)).splat(self.lanes)
        return self.code.value(
            f"select {self}, {model.like(if_true)}, {model.like(if_false)}", model.dtype, model.lanes
        )

    def at_most(self, limit: Operand) -> Value:
        """A NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).select(limit, self)

    def any(self) -> Value:
        return self.code.call(f"llvm.vector.reduce.or.{self.suffix}", BOOL, 1, self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        return self.code.call(f"llvm.{name}.{self.suffix}", self.dtype, self.lanes, self, *map(self.like, others))

    def fma(self, factor: Operand, term: Operand) -> Value:
        """Rounded once, on a host that can."""
        return self.intrinsic("fma", factor, term) if self.is_float and llvm.host().has_fma else self * factor + term

    def changed(self, instruction: str, dtype: DType) -> Value:
        """By one of LLVM's conversions."""
        if type_text(dtype) == type_text(self.dtype):
            return replace(self, dtype=dtype)
        return self.code.value(f"{instruction} {self} to {type_text(dtype, self.lanes)}", dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        return self.changed("bitcast", dtype)

    def resized(self, dtype: DType) -> Value:
        """From one type of whole numbers to another, as in C."""
        is_shorter = dtype.itemsize < self.dtype.itemsize
        return self.changed("trunc" if is_shorter else "sext" if self.dtype.kind == "i" else "zext", dtype)


Operand = Value | float


@dataclass(frozen=True)
class Pointer:
    code: Code
    name: str
    dtype: DType

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, elements: Value | int) -> Pointer:
        step = self.code.index(elements)
        return replace(self, name=self.code.named(f"getelementptr {type_text(self.dtype)}, {self}, {step}"))

    def __getitem__(self, position: Value | int) -> Value:
        return (self + position).load()

    def load(self, lanes: int = 1) -> Value:
        text = f"load {type_text(self.dtype, lanes)}, {self}, align {self.dtype.itemsize}"
        return self.code.value(text, self.dtype, lanes)

    def store(self, value: Value) -> None:
        self.code.write(f"store {value}, {self}, align {self.dtype.itemsize}")

    def view(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)


@dataclass
class Trip:
    """A loop's body replaces `carried` with the next trip's. After the loop they are the last ones."""

    index: Value
    carried: list[Value]


class Code:
    """A function of a table of int64, a table of NumPy arrays, and the items from `first` up to `last`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._block = "start"
        self.table, self.arrays = Pointer(self, "%table", INT64), Pointer(self, "%arrays", INT64)
        self.first, self.last = Value(self, "%first", INT64), Value(self, "%last", INT64)

    def __str__(self) -> str:
        head = "define void @kernel(ptr %table, ptr %arrays, i64 %first, i64 %last) nounwind {\nstart:"
        return "\n".join([*self._declarations, head, *self._stack, *self._lines, "ret void\n}"])

    def write(self, instruction: str) -> None:
        self._lines.append(instruction)

    def named(self, instruction: str) -> str:
        self.write(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.named(instruction), dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        if dtype.kind == "f":
            text = f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
        else:
            half = 1 << 8 * dtype.itemsize - 1
            text = str(bool(number)).lower() if dtype == BOOL else str((int(number) + half) % (2 * half) - half)
        return Value(self, text if lanes == 1 else f"splat ({type_text(dtype)} {text})", dtype, lanes)

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INT64)

    def iota(self, lanes: int, dtype: DType) -> Value:
        return Value(self, f"<{', '.join(f'{type_text(dtype)} {lane}' for lane in range(lanes))}>", dtype, lanes)

    def vector(self, scalars: Sequence[Value]) -> Value:
        found = scalars[0].splat(len(scalars))
        for lane, scalar in enumerate(scalars[1:], 1):
            found = self.value(f"insertelement {found}, {scalar}, i64 {lane}", found.dtype, found.lanes)
        return found

    def buffer(self, number: int, dtype: DType) -> Pointer:
        """As NumPy's PyArray_DATA, which reads the field behind an object's header. Python is slow to give it."""
        array = self.pointer(self.arrays[number], INT64)
        return self.pointer(array[object.__basicsize__ // INT64.itemsize], dtype)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.named(f"inttoptr {address} to ptr"), dtype)

    def local(self, dtype: DType, count: int) -> Pointer:
        """Room on the stack."""
        self._stack.append(f"{(name := f'%v{next(self._numbers)}')} = alloca [{count} x {type_text(dtype)}], align 64")
        return Pointer(self, name, dtype)

    def call(self, name: str, dtype: DType, lanes: int, *arguments: Value | Pointer) -> Value:
        """Of an intrinsic, or of the C library."""
        return self.value(self.call_text(name, type_text(dtype, lanes), arguments), dtype, lanes)

    def call_text(self, name: str, result: str, arguments: Sequence[Value | Pointer]) -> str:
        types = ", ".join(each.type if isinstance(each, Value) else "ptr" for each in arguments)
        self._declarations[f"declare {result} @{name}({types})"] = None
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    @contextlib.contextmanager
    def repeat(
        self, goes_on: Callable[[Trip], Value], start: Value, step: Value | int, *carried: Value
    ) -> Iterator[Trip]:
        before, (head, body, end), firsts = self._block, self._labels(3), (start, *carried)
        self.write(f"br label %{head}")
        self._enter(head)
        place, current = len(self._lines), [self.value("", each.dtype, each.lanes) for each in firsts]
        trip = Trip(current[0], current[1:])
        self.write(f"br {goes_on(trip)}, label %{body}, label %{end}")
        self._enter(body)
        yield trip
        for line, values in enumerate(zip(firsts, (trip.index + step, *trip.carried), strict=True), place):
            self._lines[line] += _phi(zip(values, (before, self._block), strict=True))
        self.write(f"br label %{head}")
        self._enter(end)
        trip.carried = current[1:]

    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, carried: Iterable[Value] = ()
    ) -> contextlib.AbstractContextManager[Trip]:
        return self.repeat(lambda trip: trip.index < stop, self.index(start), step, *carried)

    def branch(self, condition: Value, likely: Callable[[], Value | None], other: Callable[[], Value | None]) -> Value:
        """Runs `likely` if the condition holds. Gives the value of the side that ran, or the condition for none."""
        *sides, end = self._labels(3)
        self.write(f'br {condition}, label %{sides[0]}, label %{sides[1]}, !prof !{{!"branch_weights", i32 16, i32 1}}')
        results = []
        for label, side in zip(sides, (likely, other), strict=True):
            self._enter(label)
            results.append((side() or condition, self._block))
            self.write(f"br label %{end}")
        self._enter(end)
        return self.value(_phi(results), results[0][0].dtype, results[0][0].lanes)

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _enter(self, label: str) -> None:
        self.write(f"{label}:")
        self._block = label


#: A function that writes code, and the arguments that follow the `Code`.
Recipe = tuple[Callable[..., None], *tuple[Hashable, ...]]


@functools.lru_cache(_CACHED_FUNCTIONS)
def written(recipe: Recipe) -> str:
    write, *arguments = recipe
    write(code := Code(), *arguments)
    return str(code)


@functools.lru_cache(_CACHED_FUNCTIONS)
def compiled(recipe: Recipe, is_optimised: bool) -> llvm.Compiled:
    """Optimising makes compiling at least four times as slow, and changes no bit."""
    return llvm.compile_function(written(recipe), is_optimised)


def _phi(sources: Iterable[tuple[Value, str]]) -> str:
    values, blocks = zip(*sources, strict=True)
    return f"phi {values[0].type} " + ", ".join(
        f"[{v.name}, %{block}]" for v, block in zip(values, blocks, strict=True)
    )
