"""Recipes for operators that rearrange, gather and scatter elements."""

import math

import numpy as np
from fuzz.builder import always, finite
from fuzz.recipes import recipe, require


def _with(shape, axis, size):
    changed = list(shape)
    changed[axis] = size
    return changed


@recipe("Reshape", 7)
def _reshape(g, op, x):
    shape = g.factors(x.size, g.between(0, 5))
    require(math.prod(shape) == x.size and (x.size or g.opset >= 14))
    if x.size and shape and g.chance():
        shape = _with(shape, g.axis(len(shape)), -1)
    g.add(op, x, shape=shape, allowzero=None if x.size else 1, defined=always)


@recipe("Transpose", 7)
def _transpose(g, op, x):
    g.add(op, x, perm=g.maybe(g.random.sample(range(x.ndim), x.ndim), 0.9), defined=always)


@recipe("Flatten Shape Size Squeeze Unsqueeze")
def _shapes(g, op, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == 1 and g.chance(0.8)]
    axes = g.axes(x.ndim + 1)[:1] if op == "Unsqueeze" else ones or None
    start, end = (g.maybe(g.between(-4, 4)) for _ in range(2))
    g.add(op, x, axis=g.between(0, x.ndim), axes=axes, start=start, end=end, defined=always)


@recipe("Slice", 7)
def _slice(g, op, x):
    axes, bounds = g.axes(x.ndim), []
    for axis in axes:
        size, step = x.shape[axis], g.choose(1, 1, 1, 2, 3, -1, -2, 5) if g.opset >= 10 else 1
        ends = [g.choose(0, g.between(0, size // 2)), g.choose(2**63 - 1, g.between(size // 2 + 1, size + 1))]
        if step < 0:
            ends = [ends[1], g.choose(-(2**63), ends[0])]
        bounds.append([g.between(-size, size) if g.chance(0.05) else end for end in ends] + [step])
    starts, ends, steps = map(list, zip(*bounds, strict=True))
    g.add(op, x, starts=starts, ends=ends, axes=axes, steps=steps, defined=always)


@recipe("Concat", 5)
def _concat(g, op, x):
    axis = g.axis(x.ndim)
    shapes = [g.choose(x.shape, _with(x.shape, axis, g.between(0, 5))) for _ in range(g.between(0, 3))]
    parts = [x, *(g.partner(shape, x.dtype, stretch=False) for shape in shapes)]
    g.add(op, *g.random.sample(parts, len(parts)), axis=axis, defined=always)


def _cuts(g, size):
    return np.diff([0, *sorted(g.between(0, size) for _ in range(g.between(0, 2))), size]).tolist()


@recipe("Split", 3)
def _split(g, op, x):
    axis = g.axis(x.ndim)
    if g.opset >= 18 and x.shape[axis] > 1 and g.chance():
        g.add(op, x, outputs=2, axis=axis, num_outputs=2, defined=always)
    else:
        sizes = _cuts(g, x.shape[axis])
        g.add(op, x, outputs=len(sizes), axis=axis, split=sizes, defined=always)


@recipe("SplitToSequence", 2)
def _sequence(g, op, x):
    axis = g.axis(x.ndim)
    require(x.size)
    nodes = [g.node(op, x, axis=axis, split=g.choose(None, g.between(1, 3), _cuts(g, x.shape[axis])))]
    if g.chance():
        nodes.append(g.node("SequenceInsert", nodes[-1].output[0], x, position=g.choose(None, 0, 1)))
    if g.chance(0.3):
        nodes.append(g.node("SequenceErase", nodes[-1].output[0], position=g.choose(None, 0)))
    last = g.choose("ConcatFromSequence", "ConcatFromSequence", "SequenceAt", "SequenceLength")
    g.add_nodes([*nodes, g.node(last, nodes[-1].output[0], axis=axis, position=g.choose(0, -1))], always)


@recipe("Expand Tile", 2)
def _repeat(g, op, x):
    shape = [*g.shape(g.between(0, 2), 6), *(g.between(1, 4) if n == 1 else g.choose(1, n) for n in x.shape)]
    g.add(op, x, shape=shape, repeats=[g.choose(1, 1, 2, 3) for _ in x.shape], defined=always)


@recipe("Pad", 5)
def _pad(g, op, x):
    mode = g.choose("constant", "constant", "reflect", "edge", "wrap" if g.opset >= 19 else "edge")
    axes = g.axes(x.ndim) if g.opset >= 18 and g.chance() else None
    require(x.ndim and (x.size or mode == "constant"))
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)] * 2
    low = [-(n // 3) if mode == "constant" and g.chance(0.2) else 0 for n in sizes]
    pads = [
        g.between(a, min(3, n - 1) if mode == "reflect" else 3) * g.chance(0.7) for a, n in zip(low, sizes, strict=True)
    ]
    fill = g.maybe(np.array(2, x.dtype))
    g.add(op, x, pads=pads, mode=mode, axes=axes, constant_value=fill, value=g.maybe(2.0), defined=always)


@recipe("CenterCropPad")
def _center(g, op, x):
    axes = g.axes(x.ndim)
    g.add(op, x, shape=[g.between(1, x.shape[axis] + 3) for axis in axes], axes=axes, defined=always)


@recipe("Trilu")
def _trilu(g, op, x):
    g.add(op, g.ranked(x, 2, 3, 4), k=g.maybe(g.between(-4, 4)), upper=g.flag(), defined=always)


@recipe("DepthToSpace SpaceToDepth")
def _blocks(g, op, x):
    block = g.choose(2, 2, 3)
    require(x.size and x.size % block**2 == 0)
    grown = [1, block**2, 1, 1] if op == "DepthToSpace" else [1, 1, block, block]
    x = g.add("Reshape", x, shape=np.multiply(g.factors(x.size // block**2, 4), grown))
    g.add(op, x, blocksize=block, mode=g.choose(None, "DCR", "CRD"))


@recipe("ReverseSequence")
def _reverse(g, op, x):
    x, time = g.ranked(x, 2, 3, 4), g.between(0, 1)
    lengths = g.indices(x.shape[1 - time : 2 - time], x.shape[time] + 1, negative=False, dtype="i8")
    g.add(op, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe("Gather", 5)
def _gather(g, op, x):
    axis = g.axis(x.ndim)
    g.add(op, x, g.indices(g.shape(g.between(0, 2), 20), x.shape[axis]), axis=axis, defined=always)


@recipe("Compress")
def _compress(g, op, x):
    axis = g.maybe(g.axis(x.ndim))
    condition = g.tensor(g.numpy().random(x.size if axis is None else x.shape[axis]) < 0.6, fed=0.6)
    g.add(op, x, condition, axis=axis, defined=always)


@recipe("NonZero Unique")
def _selection(g, op, x):
    """Not of floats that are computed, or moved to check a gradient: all later shapes might differ."""
    require(x.ndim and x.name in g.feeds | g.constants and len(g.floats) > 1)
    require(x.size or op == "NonZero")  # onnxruntime would abort.
    g.add(op, x, axis=g.maybe(g.axis(x.ndim)), sorted=g.flag(), outputs=g.between(1, 4) if op == "Unique" else 1)


@recipe("GatherElements", 2)
def _gather_elements(g, op, x):
    axis = g.axis(x.ndim)
    shape = [g.between(min(n, 1), n) if g.chance(0.2) else n for n in x.shape]
    g.add(op, x, g.indices(_with(shape, axis, g.between(1, 5)), x.shape[axis]), axis=axis, defined=always)


@recipe("GatherND", 2)
def _gather_nd(g, op, x):
    require(x.ndim and x.size)
    batch = g.between(0, x.ndim - 1) if g.opset >= 12 else 0
    sizes = np.array(x.shape[batch : g.between(batch + 1, x.ndim)])
    shape = (*x.shape[:batch], *g.shape(g.between(0, 2), 8), len(sizes))
    g.add(op, x, g.tensor(g.numpy().integers(-sizes, sizes, shape), 0.6), batch_dims=batch, defined=always)


def _scatter_reduction(g, x):
    known = [None, "add", "mul", "max", "min"][: 1 + 2 * (g.opset >= 16) + 2 * (g.opset >= 18)]
    return None if x.dtype.kind == "b" else g.choose(*known)


@recipe("ScatterElements ScatterElements Scatter")
def _scatter_elements(g, op, x):
    axis, reduction = g.axis(x.ndim), _scatter_reduction(g, x)
    require(x.size)
    shape = [g.between(1, n) for n in x.shape]
    if reduction:
        indices = g.indices(_with(shape, axis, g.between(1, 6)), x.shape[axis])
    else:  # Duplicates are not defined without a reduction.
        order = g.numpy().random(_with(shape, axis, x.shape[axis])).argsort(axis)
        indices = g.tensor(order.take(range(shape[axis]), axis), 0.6)
    g.add(op, x, indices, g.partner(indices.shape, x.dtype, stretch=False), axis=axis, reduction=reduction)


@recipe("ScatterND", 2)
def _scatter_nd(g, op, x):
    require(x.ndim and x.size)
    depth, reduction = g.between(1, x.ndim), _scatter_reduction(g, x)
    places = math.prod(x.shape[:depth])
    shape = g.factors(g.between(1, 6 if reduction else min(places, 12)), g.between(1, 2))
    flat = g.numpy().choice(places, shape, replace=bool(reduction))
    indices = g.tensor(np.stack(np.unravel_index(flat, x.shape[:depth]), -1), 0.6)
    g.add(op, x, indices, g.partner((*shape, *x.shape[depth:]), x.dtype, stretch=False), reduction=reduction)


@recipe("TensorScatter")
def _tensor_scatter(g, op, x):
    x = g.ranked(x, 2, 3, 4)
    require(x.size)
    axis, mode = g.between(1, x.ndim - 1), g.choose("linear", "circular")
    length = g.between(1, x.shape[axis])
    starts = g.indices(x.shape[:1], x.shape[axis] - (length - 1) * (mode == "linear"), negative=False, dtype="i8")
    g.add(op, x, g.data(_with(x.shape, axis, length), x.dtype), g.maybe(starts, 0.8), axis=axis, mode=mode)


@recipe("OneHot")
def _one_hot(g, op, x):
    def defined(indices, *_):
        return finite(indices) and (g.opset >= 11 or (indices >= 0).all())

    require(x.dtype.kind == "i")
    values = g.data((2,), g.choose(*g.floats))
    g.add(op, x, g.tensor(np.int64(g.between(1, 6)), 0.1), values, axis=g.axis(x.ndim + 1), defined=defined)
