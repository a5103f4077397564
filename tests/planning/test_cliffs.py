"""No shape of a product or a pool costs far more than its arithmetic and its bytes call for."""

import math
from random import Random

import numpy as np
import pytest

import ipusim
from support.chips import text_model
from support.effort import examples
from support.nodes import one_node

# Of the bound below. Half of all shapes take under 1.1 times the bound, and one in a hundred over 3.5 times.
_MOST = 8


def estimated(op, shapes, *, backward=True, **attributes):
    model, feeds = one_node(op, *(np.broadcast_to(np.float16(0), shape) for shape in shapes), **attributes)
    return ipusim.estimate(model, gradients=list(feeds) if backward else [])


def size(random, most):
    return int((most + 1) ** random.random())


def matmul(random):
    """The operands' shapes, the attributes, the result's size, the multiply-adds, and how many suit one cycle."""
    groups, rows, inner, columns = random.choice([1, size(random, 500)]), *(size(random, 30_000) for _ in range(3))
    shapes = (groups, rows, inner), random.choice([(inner, columns), (groups, inner, columns)])
    outputs = groups * rows * columns
    return shapes, {}, outputs, outputs * inner, min(2 * min(rows, inner, columns), 32)


def windows(random, dilates):
    rank = random.choice([1, 2, 2, 3])
    field = [1 + size(random, (20_000, 700, 60)[rank - 1]) for _ in range(rank)]
    taps = [random.choice([1, min(3, n), size(random, n), size(random, n), n]) for n in field]
    widest = [(n - 1) // max(k - 1, 1) if dilates else 1 for n, k in zip(field, taps, strict=True)]
    gaps = [random.choice([1, 1, size(random, most)]) for most in widest]
    strides, pads = (
        [random.choice([1, 1, 2, size(random, 16), k]) for k in taps],
        [random.choice([0, (k - 1) // 2]) for k in taps],
    )
    axes = zip(field, taps, gaps, strides, pads, strict=True)
    outputs = [(n + 2 * pad - (k - 1) * gap - 1) // stride + 1 for n, k, gap, stride, pad in axes]
    return field, outputs, {"kernel_shape": taps, "strides": strides, "dilations": gaps, "pads": pads * 2}


def pool(random, op):
    (field, outputs, attributes), lead = windows(random, op == "MaxPool"), (size(random, 256), size(random, 256))
    results = math.prod([*lead, *outputs])
    return [(*lead, *field)], attributes, results, results * math.prod(attributes["kernel_shape"]), 1


def convolution(random, op):
    (field, outputs, attributes), groups = windows(random, True), random.choice([1, 1, size(random, 128)])
    batch, channels, filters = (size(random, 256) for _ in range(3))
    x, y = (batch, groups * channels, *field), (batch, groups * filters, *outputs)
    w = groups * filters, channels, *attributes["kernel_shape"]
    first, result = (x, y) if op == "Conv" else (y, x)
    rate = min(2 * min(channels, filters), 32)
    return (first, w), attributes | {"group": groups}, math.prod(result), math.prod(y) * math.prod(w[1:]), rate


@pytest.mark.parametrize("seed", range(examples(40)))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "MatMul"])
def test_a_random_shape_fits_and_stays_near_its_bound(op, seed):
    random, elements, terms = Random(f"{op} {seed}"), 0, 0
    while not (1e5 < elements < 1e7 and terms < (5e8 if "Pool" in op else 2e10)):
        drawn = matmul(random) if op == "MatMul" else (pool if "Pool" in op else convolution)(random, op)
        shapes, attributes, results, terms, rate = drawn
        elements = results + sum(map(math.prod, shapes))

    profile = estimated(op, shapes, **attributes)

    # Each of three passes does the arithmetic, sends each element once at 2 a cycle, and starts a few steps.
    bound = 3 * ((terms / rate + elements / 2) / profile.chip.tiles + 3000)
    assert profile.cycles.total < _MOST * bound, (shapes, attributes)
    assert profile.summary()["memory"]["fits"], (shapes, attributes)


@pytest.mark.parametrize("taps", [120, 117, 90])
def test_the_gradients_of_a_window_that_spans_its_field_cost_a_few_forward_passes(taps):
    shapes = (256, 1, 20, 120), (64, 1, 3, taps)
    assert estimated("Conv", shapes).cycles.total < 8 * estimated("Conv", shapes, backward=False).cycles.total


@pytest.mark.parametrize(("taps", "dilation"), [(2, 600), (20, 30), (200, 3)])
def test_a_large_dilated_pool_fits(taps, dilation):
    profile = estimated("MaxPool", [(1, 1, 700, 700)], kernel_shape=[taps] * 2, dilations=[dilation] * 2)
    assert profile.summary()["memory"]["max_tile_bytes"] < 50_000


@pytest.mark.parametrize(
    ("shapes", "dilations"), [([(1, 32, 65536), (32, 32, 3)], [8192]), ([(1, 3, 700, 700), (8, 3, 5, 5)], [150] * 2)]
)
def test_a_wide_dilation_costs_little_more_than_none(shapes, dilations):
    assert estimated("Conv", shapes, dilations=dilations).cycles.total < 2 * estimated("Conv", shapes).cycles.total


def test_a_dilation_of_half_the_field_is_no_cliff():
    shapes = [(1, 256, 65, 65), (256, 256, 3, 3)]
    narrower, wider = (estimated("Conv", shapes, dilations=[gap] * 2, pads=[gap] * 4).cycles.total for gap in (31, 32))
    assert wider < 1.2 * narrower


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("table", [(128, 2048), (1000, 200), (50_000, 64)])
def test_more_indices_are_never_cheaper(table, reduction):
    def cycles(count):
        text = f"""g (float16{list(table)} t, int64[{count}, 1] i, float16[{count}, {table[1]}] u) => (float16[] y) {{
            y = ScatterND <reduction = "{reduction}"> (t, i, u) }}"""
        return ipusim.estimate(text_model(text)).cycles.total

    found = [cycles(count) for count in (15, 150, 1500, 15_000, 150_000)]
    assert found == sorted(found)
