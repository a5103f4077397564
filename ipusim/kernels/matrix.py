"""The matmul kernel, and what convolutions share with it: each tile multiplies one block, and yields partial sums."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import (
    FLOAT16,
    FLOAT32,
    DType,
    Ints,
    Shape,
    device_bytes,
    is_float,
)
from ipusim.jit.loops import RUN_TERMS
from ipusim.jit.products import Factor, Parts, record_product
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder
from ipusim.kernels.elementwise import lanes, whole_rounds
from ipusim.kernels.rates import function_cycles, is_integer, vector_type
from ipusim.kernels.vertices import Cycles, Kernel, Reach, Reaches, Slab, Work, by_tile, rounded_afterwards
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


def flop_picojoules(target: Target, dtype: DType, partials: DType) -> float:
    """In the mode that `matrix_mode` gives."""
    rates, (_, dtype) = target.energy, matrix_mode(target, dtype, partials)
    if dtype == FLOAT16:
        return rates.float16_half_partials_picojoules if partials == FLOAT16 else rates.float16_picojoules
    return rates.float32_picojoules if dtype == FLOAT32 else rates.float8_picojoules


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


def inner_lengths(first: Ints, block: int, size: int) -> Ints:
    return np.minimum(block, size - first * block)


class Factors(NamedTuple):
    a: Factor
    b: Factor
    #: Those of a part, along the axes that are summed.
    lengths: Shape
    #: The axes of a part's results that are the groups, the lines of `a` and the lines of `b`.
    order: Sequence[int]


@dataclass(frozen=True)
class Product(Kernel):
    """A kernel whose work starts with axes that number the parts of a split sum."""

    #: Set by a group that holds all the parts and their sums: the type of the partials, which then stay in registers.
    #: The output has one axis in place of those of the parts, with the sum of each run of `RUN_TERMS`.
    summing: DType | None = field(default=None, kw_only=True)

    pointwise = False

    @property
    def part_axes(self) -> int:
        return 1

    @abstractmethod
    def factors(self, recorder: Recorder, inputs: Sequence[Region], out: Region) -> Factors:
        """`out` is one part's results."""

    def record(self, recorder: Recorder, slab: Slab) -> None:
        with rounded_afterwards(recorder, slab) as (out,):
            lead = self.part_axes if self.summing is None else 1
            a, b, lengths, order = self.factors(recorder, slab.inputs, out.only(*range(lead, out.ndim)))
            parts = Parts(lengths, out.dtype)
            if self.summing is not None:
                parts = parts._replace(dtype=self.summing, together=RUN_TERMS)
            record_product(recorder, a, b, parts, out.only(*(lead + axis for axis in order), *range(lead)))


@dataclass(frozen=True)
class MatMul(Product):
    """a (group, row, inner) by b (group, inner, column) gives partials (inner's part, group, row, column)."""

    rows: int
    inner: int
    columns: int

    axis_names = ("inner", "groups", "rows", "columns")

    def reaches(self) -> tuple[Reaches, ...]:
        inner = Reach(0, self.inner, self.inner)
        return (Reach(1), Reach(2), inner), (Reach(1), inner, Reach(3))

    def factors(self, recorder: Recorder, inputs: Sequence[Region], out: Region) -> Factors:
        a, b = inputs
        return Factors(Factor(a, 1), Factor(b.only(0, 2, 1), 1), (self.inner,), range(3))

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
