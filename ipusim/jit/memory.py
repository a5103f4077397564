"""Loads and stores of vectors whose elements may be fewer than their lanes, or lie apart. None touches any other."""

from typing import Literal

from ipusim.jit.code import INT32, Pointer, Value

#: A vector's elements are all one, are neighbours, or lie a stride apart.
Spacing = Literal["same", "dense", "strided"]

# Most hosts have masked loads and stores only for elements of this size and more.
_MASKED_BYTES = 4


def spacing_of(stride: int) -> Spacing:
    return "same" if stride == 0 else "dense" if stride == 1 else "strided"


def lanes_below(count: Value, lanes: int) -> Value:
    return count.code.iota(lanes, INT32) < count.resized(INT32)


def load(first: Pointer, spacing: Spacing, stride: Value, count: Value, lanes: int) -> Value:
    """The lanes from `count` on repeat the first, so that they overflow only where it does."""
    code = first.code

    def repeated() -> Value:
        return first.load().splat(lanes)

    def one_by_one() -> Value:
        (room := code.local(first.dtype, lanes)).store(repeated())
        with code.loop(0, count) as lane:
            (room + lane.index).store(first[lane.index * stride])
        return room.load(lanes)

    def masked() -> Value:
        arguments = first, code.constant(first.dtype.itemsize, INT32), lanes_below(count, lanes), repeated()
        return code.call(f"llvm.masked.load.{arguments[-1].suffix}.p0", first.dtype, lanes, *arguments)

    if spacing != "dense":
        return repeated() if spacing == "same" else one_by_one()
    partly = masked if first.dtype.itemsize >= _MASKED_BYTES else one_by_one
    return code.branch(count.equals(lanes), lambda: first.load(lanes), partly)


def store(value: Value, first: Pointer, spacing: Spacing, stride: Value, count: Value) -> None:
    code = first.code

    def one_by_one() -> None:
        (room := code.local(first.dtype, value.lanes)).store(value)
        with code.loop(0, count) as lane:
            (first + lane.index * stride).store(room[lane.index])

    def masked() -> None:
        arguments = value, first, code.constant(first.dtype.itemsize, INT32), lanes_below(count, value.lanes)
        code.write(code.call_text(f"llvm.masked.store.{value.suffix}.p0", "void", arguments))

    if spacing == "dense":
        partly = masked if first.dtype.itemsize >= _MASKED_BYTES else one_by_one
        code.branch(count.equals(value.lanes), lambda: first.store(value), partly)
    else:
        one_by_one()
