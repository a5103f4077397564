"""Random calls of the compiled kernels, on any strides and edges. NumPy works out the very bits that each must give."""

import functools
import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ipusim.dtypes import compute_type, is_float
from ipusim.jit import llvm
from ipusim.kernels import expr
from ipusim.kernels.convolution import Convolution, WeightsGradient
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula, unchanged
from ipusim.kernels.matrix import MatMul
from ipusim.kernels.packed import PackedMatMul
from ipusim.kernels.reduce import COMBINE, Reduce, identity
from ipusim.kernels.window import Sliding, Window
from support.kernels import assert_equal_bits, placed, run_kernel

FLOATS = [np.dtype(each) for each in ("float32", "float32", "float16", "float64", ml_dtypes.bfloat16)]
NUMBERS = [*FLOATS, *map(np.dtype, ("int32", "int64", "uint8"))]
LANES = RUN = 16


class Trial(NamedTuple):
    kernel: object
    inputs: list
    expected: np.ndarray
    random: np.random.Generator

    def __str__(self):
        return "\n".join(map(str, [self.kernel, *(each.region for each in self.inputs)]))


def pick(random, options):
    return options[random.integers(len(options))]


def sizes(random, count, most, least=1):
    """Around the edges of vectors and blocks, with a product of at most `most`."""
    edges = [least, 1, 1, 2, 3, 4, 5, 6, 7, 12, 13, 15, 16, 17, 31, 32, 33, 49, 127, 129, 255, 257, 600, 4100, 33000]
    found = []
    for _ in range(count):
        found.append(pick(random, [size for size in edges if size * max(math.prod(found), 1) <= most]))
    return tuple(random.permutation(found).astype(int).tolist())


def operand(random, shape, dtype):
    """Floats have 14 bits at most, so that float64 holds their products and sums exactly."""
    values = random.integers(-(1 << 14), 1 << 14, shape)
    return placed(np.asarray(values / (1 << 13) if is_float(dtype) else values).astype(dtype), random, may_repeat=True)


def wide(each):
    if not each.region.size:
        return np.empty(each.region.shape, compute_type(each.region.dtype))
    return each.array.astype(compute_type(each.region.dtype))


def _map(random):
    shape, dtype = sizes(random, random.integers(5), 100_000, least=0), pick(random, NUMBERS)
    if random.random() < 0.4:
        x = operand(random, shape, dtype)
        return Map(unchanged(dtype)), [x], wide(x).astype(pick(random, [dtype, dtype, *FLOATS[:3]]))
    x, y, z = inputs = [operand(random, shape, dtype) for _ in range(3)]
    formula = Formula.trace(lambda x, y, z: expr.where(x < y, x * y + 3, z), *[dtype] * 3)
    return Map(formula), inputs, np.where(wide(x) < wide(y), wide(x) * wide(y) + 3, wide(z)).astype(dtype)


def in_order(combine, terms):
    """Runs one after another, and then the largest whole tree of them with the rest."""
    if len(terms) <= RUN:
        return functools.reduce(combine, terms)
    half = RUN << (-(-len(terms) // RUN) - 1).bit_length() - 1
    return combine(in_order(combine, terms[:half]), in_order(combine, terms[half:]))


def reduced(operation, terms, *, along_rows):
    combine = COMBINE[operation]
    if not along_rows or len(terms) < 4:
        return in_order(combine, terms)
    rest = np.full((-len(terms) % LANES, *terms.shape[1:]), identity(operation, terms.dtype), terms.dtype)
    lanes = in_order(
        combine, np.concatenate([terms, -rest if operation == "sum" else rest]).reshape(-1, LANES, *rest.shape[1:])
    )
    while len(lanes) > 1:
        lanes = combine(*np.split(lanes, 2))
    return lanes[0]


def _reduction(random):
    lead, dtype, operation = int(random.integers(1, 4)), pick(random, NUMBERS), pick(random, ["sum", "sum", "max"])
    shape, along_rows = sizes(random, lead + random.integers(1, 4), 100_000), bool(random.integers(2))
    inputs, before, after = [operand(random, shape, dtype)], None, None
    terms = wide(inputs[0])
    if random.random() < 0.4:
        inputs.append(operand(random, shape, dtype))
        before, terms = Formula.trace(lambda x, y: abs(x * y), dtype, dtype), abs(terms * wide(inputs[1]))
    total = reduced(operation, terms.reshape(-1, *shape[lead:]), along_rows=along_rows)
    if random.random() < 0.4:
        inputs.append(operand(random, shape[lead:], dtype))
        after, total = Formula.trace(lambda x, y: x * 3 - y, dtype, dtype), total * 3 - wide(inputs[-1])
    return Reduce(operation, along_rows, before, after), inputs, total.astype(dtype)


def _sliding(random, rank):
    return tuple(Sliding(*(pick(random, [1, 1, 2, 3]) for _ in range(3))) for _ in range(rank))


def _taps(x, sliding, field):
    """Each tap's view of the last axes."""
    offsets = itertools.product(*(axis.offsets for axis in sliding))
    return [x[..., *map(Sliding.tap, sliding, each, field)] for each in offsets]


def _window(random):
    field, dtype = sizes(random, random.integers(1, 4), 3000), pick(random, NUMBERS)
    sliding = _sliding(random, len(field))
    x = operand(random, tuple(map(Sliding.span, sliding, field)), dtype)
    return Window("max", sliding), [x], np.max(_taps(wide(x), sliding, field), axis=0).astype(dtype)


def partial_sum(pairs, partials):
    """In order, from zero, with fused multiply-adds."""
    dtype = compute_type(partials)
    total, is_fused = np.zeros((), dtype), is_float(dtype) and llvm.host().has_fma
    for a, b in pairs:
        total = (a.astype(np.float64) * b + total).astype(dtype) if is_fused else a * b + total
    return total.astype(partials)


def _stored(random, kernel, inputs, parts, partials):
    """`parts` has the pairs of factors of each part, as an array of lists."""
    sums = np.stack([partial_sum(pairs, partials) for pairs in parts.flat])
    if random.random() < 0.5:
        return kernel(), inputs, sums.reshape(*parts.shape, *sums.shape[1:])
    runs = np.split(sums.astype(compute_type(partials)), range(RUN, len(sums), RUN))
    return kernel(summing=partials), inputs, np.stack([functools.reduce(np.add, run) for run in runs])


def _parts(sizes, lengths, pairs):
    parts = np.empty([-(-size // length) for size, length in zip(sizes, lengths, strict=True)], object)
    for part in np.ndindex(parts.shape):
        ranges = (range(n * length, size)[:length] for n, length, size in zip(part, lengths, sizes, strict=True))
        parts[part] = [pair for position in itertools.product(*ranges) for pair in pairs(*position)]
    return parts


def _types(random):
    dtype = pick(random, NUMBERS)
    return dtype, dtype if dtype == np.float16 and random.random() < 0.5 else compute_type(dtype)


def _matmul(random):
    (groups, rows, columns), (dtype, partials) = sizes(random, 3, 5000), _types(random)
    (inner,), length = sizes(random, 1, 260), int(random.integers(1, 40))
    a, b = inputs = [operand(random, (groups, *shape), dtype) for shape in ((rows, inner), (inner, columns))]
    kernel, left, right = functools.partial(MatMul, 1, length, 1), wide(a), wide(b)
    if dtype == np.float16 and random.random() < 0.7:
        codes = placed(random.integers(-8, 8, right.shape).astype(pick(random, [np.int8, ml_dtypes.int4])), random)
        inputs, kernel = [a, codes, b], functools.partial(PackedMatMul, 1, length, 1, 2)
        right = (codes.array.astype(np.float32) * right).astype(dtype).astype(np.float32)
    parts = _parts([inner], [length], lambda k: [(left[:, :, k, None], right[:, None, k])])
    return _stored(random, kernel, inputs, parts, partials)


def _convolution(random):
    rank, (dtype, partials) = int(random.integers(1, 4)), _types(random)
    (batch, groups, channels, filters, *field), sliding = sizes(random, 4 + rank, 2000), _sliding(random, rank)
    x = operand(random, (batch, groups, channels, *map(Sliding.span, sliding, field)), dtype)
    block, taps = [int(random.integers(1, 6)) for _ in range(2 + rank)], _taps(wide(x), sliding, field)
    settings = block[0], block[1], 1, tuple(block[2:]), sliding, 0
    if random.random() < 0.6:
        w = operand(random, (groups, filters, channels, *(axis.taps for axis in sliding)), dtype)
        weights = wide(w).reshape(groups, filters, channels, len(taps), *[1] * rank)

        def by_weights(c):
            return [(tap[:, :, c, None], weights[:, :, c, number]) for number, tap in enumerate(taps)]

        kernel, parts = functools.partial(Convolution, *settings), _parts([channels], block[1:2], by_weights)
        return _stored(random, kernel, [x, w], parts, partials)
    dy = operand(random, (batch, groups, filters, *field), dtype)
    changes, patches = wide(dy), np.stack(taps, -1).reshape(*taps[0].shape, *(axis.taps for axis in sliding))

    def by_changes(sample, *position):
        change = changes[sample, :, :, *position].reshape(groups, filters, 1, *[1] * rank)
        return [(change, patches[sample, :, :, *position][:, None])]

    parts = _parts([batch, *field], [block[0], *block[2:]], by_changes)
    return _stored(random, functools.partial(WeightsGradient, *settings), [x, dy], parts, partials)


def make_kernel_trial(seed):
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        kernel, inputs, expected = [_map, _reduction, _matmul, _convolution, _reduction, _window][seed % 6](random)
    return Trial(kernel, inputs, np.asarray(expected), random)


def check_kernel(trial):
    kernel, inputs, expected, random = trial
    how = {"is_optimised": bool(random.integers(2)), "threads": pick(random, [1, 1, 3])}
    assert_equal_bits(run_kernel(kernel, inputs, placed(expected, random), **how), expected)
    return [type(kernel).__name__]
