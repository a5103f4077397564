"""The matmul kernel, and what convolutions share with it: each tile multiplies one block, and yields partial sums."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Ints,
    Shape,
    compute_type,
    device_bytes,
    is_float,
)
from ipusim.kernels.elementwise import lanes, whole_rounds
from ipusim.kernels.moving import assign, copy
from ipusim.kernels.rates import function_cycles, is_integer, vector_type
from ipusim.kernels.threads import CHUNK_ELEMENTS, Chunk, chunks, share
from ipusim.kernels.vertices import Cycles, Kernel, Reach, Reaches, Work, by_tile
from ipusim.targets.target import MatrixMode, Target


def is_float8(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


def matrix_mode(target: Target, dtype: DType, partials: DType) -> tuple[MatrixMode, DType]:
    """How the matrix unit multiplies such floats, and in which type. One that it lacks is priced as float16."""
    matrix = target.matrix
    if is_float8(dtype) and matrix.has_float8:
        return matrix.float8, dtype
    if vector_type(dtype) == FLOAT16:
        return matrix.float16_half_partials if partials == FLOAT16 else matrix.float16, FLOAT16
    return matrix.float32, FLOAT32


def product_cycles(
    target: Target,
    types: tuple[DType, DType],
    groups: Ints,
    rows: Ints,
    inner: Ints,
    columns: Ints,
    *,
    taps: Shape = (),
    lines: Ints | int = 0,
) -> Cycles:
    """Cycles of one tile for `groups` products of rows × inner by inner × columns, given input and partials types.

    In a pass, the matrix unit loads a block of the second operand and streams the rows past it, shared among the
    workers. A convolution sums such products over its `taps`, and its rows lie in so many `lines` of the field.
    Thin products are quicker on the vector unit. Integers take a scalar multiply and an add.
    """
    (dtype, partials), matrix, workers, count = types, target.matrix, target.tile.workers, math.prod(taps)
    outputs = groups * rows * columns
    store_cycles = outputs * (device_bytes(partials) / target.tile.copy_rate)
    pass_cycles = matrix.pass_cycles + (count > 1) * lines * matrix.line_cycles
    cycles: Cycles = (_term_cycles(target, dtype, outputs) * inner + (count > 1) * pass_cycles) * count
    cycles += matrix.pass_cycles + store_cycles
    if is_float(dtype):
        mode, dtype = matrix_mode(target, dtype, partials)
        # Taps along one axis can share a block with the channels, which helps where those are few.
        shared, width = max(taps, default=1), lanes(target, dtype)
        blocks = -(-(-(-inner // width) * width * shared) // mode.inputs) * (count // shared)
        streaming = -(-rows // workers) * workers * mode.cycles_per_row
        loading = mode.inputs * mode.outputs * device_bytes(dtype) / matrix.load_bytes_per_cycle
        passes = groups * blocks * -(-columns // mode.outputs)
        # A window's partials are zeroed first; a matmul's first pass writes them.
        cycles = np.minimum(cycles, passes * (streaming + loading + pass_cycles) + (count > 1) * store_cycles)
    return cycles + matrix.vertex_cycles


def _term_cycles(target: Target, dtype: DType, outputs: Ints) -> Cycles:
    """To add one product to each output, without the matrix unit."""
    if is_integer(dtype):
        return whole_rounds(outputs, target, dtype, is_scalar=True) * (2 * function_cycles(target, "add", dtype))
    vectors = whole_rounds(outputs, target, vector_type(dtype)) / lanes(target, vector_type(dtype))
    return vectors * (target.matrix.vector_cycles / target.tile.scalar_speedup)


class Run(NamedTuple):
    """Equal blocks along an axis: `number` blocks of `length`, from block `first` and element `start`."""

    first: int
    start: int
    number: int
    length: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.number * self.length)

    @property
    def blocks(self) -> slice:
        return slice(self.first, self.first + self.number)

    @property
    def shape(self) -> tuple[int, int]:
        return self.number, self.length


def runs(size: int, block: int) -> Iterator[Run]:
    """The full blocks of an axis, then its short last one."""
    full, rest = divmod(size, block)
    if full:
        yield Run(0, 0, full, block)
    if rest:
        yield Run(full, full * block, 1, rest)


def product_type(a: Array, b: Array, terms: int) -> DType:
    """The type in which to sum so many products. NumPy has no BLAS for integers, so those go as floats if they can.

    They can when no sum, in any order, leaves the whole numbers that the float holds. The choice then changes no bit.
    """
    if is_float(a.dtype):
        return compute_type(a.dtype)
    bound = terms * math.prod(max(-int(each.min()), int(each.max()), 1) for each in (a, b))
    return next((dtype for dtype in (FLOAT32, FLOAT64) if bound <= 2 ** (np.finfo(dtype).nmant + 1)), a.dtype)


def packed(array: Array, shape: Shape, dtype: DType) -> Array:
    """A fresh contiguous copy. BLAS then takes the same path however tiles are grouped."""
    blocks = np.empty(shape, dtype)
    copy(blocks.reshape(array.shape), array)
    return blocks


def multiply(left: Array, right: Array, out: Array) -> None:
    """Stores the products of two stacks of blocks. The axes of `out` behind the stack's hold a block in order."""
    (rows, inner), columns, stack = left.shape[-2:], right.shape[-1], out.shape[: left.ndim - 2]
    left, right = (np.broadcast_to(blocks, stack + blocks.shape[-2:]) for blocks in (left, right))
    # A vector, or rows that are not dense, could take another routine than a fresh array does.
    is_direct = (
        out.dtype == left.dtype
        and out.shape[len(stack) :] == (rows, columns)
        and min(rows, inner, columns) > 1
        and out.strides[-1] == out.itemsize
        and out.strides[-2] >= columns * out.itemsize
    )

    def store(chunk: Chunk) -> None:
        if is_direct:
            np.matmul(left[chunk], right[chunk], out=out[chunk])
            return
        products = np.matmul(left[chunk], right[chunk])
        if is_float(products.dtype) and not is_float(out.dtype):
            products = products.astype(INT64)  # Integers wrap when they are stored. Floats would not.
        assign(out[chunk], products.reshape(out[chunk].shape))

    share(store, chunks(stack, CHUNK_ELEMENTS // (rows * columns)))


def inner_lengths(first: Ints, block: int, size: int) -> Ints:
    return np.minimum(block, size - first * block)


@dataclass(frozen=True)
class MatMul(Kernel):
    """a (group, row, inner) by b (group, inner, column) gives partials (inner's part, group, row, column)."""

    rows: int
    inner: int
    columns: int

    pointwise = False
    axis_names = ("inner", "groups", "rows", "columns")

    def reaches(self) -> tuple[Reaches, ...]:
        inner = Reach(0, self.inner, self.inner)
        return (Reach(1), Reach(2), inner), (Reach(1), inner, Reach(3))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (a, b), (out,) = inputs, outputs
        groups, dtype = len(a), product_type(a, b, self.inner)
        for k in runs(a.shape[2], self.inner):
            rights = []
            for n in runs(b.shape[2], self.columns):
                right = b[:, k.span, n.span].reshape(groups, *k.shape, *n.shape).transpose(1, 0, 3, 2, 4)
                rights.append((n, packed(right, (k.number, groups, 1, n.number, k.length, n.length), dtype)))
            for m in runs(a.shape[1], self.rows):
                left = a[:, m.span, k.span].reshape(groups, *m.shape, *k.shape).transpose(3, 0, 1, 2, 4)
                left = packed(left, (k.number, groups, m.number, 1, m.length, k.length), dtype)
                for n, right in rights:
                    partials = out[k.blocks, :, m.span, n.span].reshape(k.number, groups, *m.shape, *n.shape)
                    multiply(left, right, partials.swapaxes(3, 4))

    def cycles(self, target: Target, work: Work) -> Cycles:
        tiles, start, stop = work.boxes.corners(work.shape)
        _, groups, rows, columns = stop - start
        inner = inner_lengths(start[0], self.inner, work.input_shapes[0][2])
        types = work.input_types[0], work.output_types[0]
        return by_tile(target, tiles, matmul_cycles(target, types, groups, rows, inner, columns))

    def flops(self, work: Work) -> int:
        return 2 * math.prod(work.input_shapes[0]) * work.shape[3] * is_float(work.input_types[0])


def matmul_cycles(
    target: Target, types: tuple[DType, DType], groups: Ints, rows: Ints, inner: Ints, columns: Ints
) -> Cycles:
    """Either operand of a matmul can be the one that the matrix unit holds."""
    one_way = product_cycles(target, types, groups, rows, inner, columns)
    return np.minimum(one_way, product_cycles(target, types, groups, columns, inner, rows))
