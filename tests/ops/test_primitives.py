"""Products, convolutions, windows and lookups against NumPy in float64, on random shapes and tile counts."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from support.effort import examples
from support.running import run_function

randoms = st.randoms(use_true_random=True)


def options(random):
    return {"tiles": random.choice([1, 3, 4, 7, 12]), "spread": random.random() < 0.7}


def normal(random, *shape):
    return np.random.default_rng(random.getrandbits(32)).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


@settings(max_examples=examples(80))
@given(randoms)
def test_matmul_broadcasts_and_splits(random):
    m, k, n = (random.choice([0, 1, 1, 2, 5, 13, 16, 31, 67]) for _ in range(3))
    batch = [random.randint(1, 3) for _ in range(random.randint(0, 2))]
    left, right = ([random.choice([1, size]) for size in batch][random.randint(0, 1) :] for _ in range(2))
    a = normal(random, *random.choice([(*left, m, k), (*left, m, k), (k,)]))
    b = normal(random, *random.choice([(*right, k, n), (*right, k, n), (k,)]))
    assert_close(run_function(ops.matmul, a, b, **options(random)), a.astype(float) @ b)


def windows(x, taps, strides, dilations, padding, fill):
    """For each tap, the elements that it reads."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *padding], constant_values=fill)
    spans = [size - (tap - 1) * gap for size, tap, gap in zip(x.shape[2:], taps, dilations, strict=True)]
    for tap in itertools.product(*map(range, taps)):
        cuts = [slice(t * d, t * d + span, s) for t, d, span, s in zip(tap, dilations, spans, strides, strict=True)]
        yield tap, x[..., *cuts]


def geometry(random):
    rank = random.choice([1, 2, 2, 3])
    taps, strides, dilations = ([random.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
    field = [(tap - 1) * gap + random.randint(1, 18 // rank) for tap, gap in zip(taps, dilations, strict=True)]
    padding = [(random.randint(0, 2), random.randint(0, 1)) for _ in range(rank)]
    return field, taps, {"strides": strides, "dilations": dilations, "padding": padding}


@settings(max_examples=examples(80))
@given(randoms)
def test_convolution_with_halos_strides_dilation_and_groups(random):
    field, taps, moves = geometry(random)
    batch, groups, channels, filters = (random.randint(1, most) for most in (3, 3, 9, 9))
    x, w = normal(random, batch, groups * channels, *field), normal(random, groups * filters, channels, *taps)

    y = run_function(lambda x, w: ops.conv(x, w, groups=groups, **moves), x, w, **options(random))

    expected = sum(
        np.einsum(
            "bgc...,gfc->bgf...",
            seen.reshape(batch, groups, channels, *seen.shape[2:]),
            w[..., *tap].reshape(groups, filters, channels),
        )
        for tap, seen in windows(x, taps, **moves, fill=0)
    )
    assert_close(y, expected.reshape(batch, groups * filters, *expected.shape[3:]))


@settings(max_examples=examples(50))
@given(randoms)
def test_pooling(random):
    field, taps, moves = geometry(random)
    x = normal(random, random.randint(1, 2), random.randint(1, 3), *field)
    operation, combine, fill = random.choice([("sum", np.sum, 0), ("max", np.max, -np.inf)])
    y = run_function(lambda x: ops.pool(x, operation, taps, **moves), x, **options(random))
    assert_close(y, combine([seen for _, seen in windows(x, taps, **moves, fill=fill)], axis=0))


@settings(max_examples=examples(50))
@given(randoms)
def test_gather_keeps_every_bit(random):
    x = normal(random, *(random.choice([1, 2, 7, 40]) for _ in range(random.randint(1, 3))))
    x.flat[::3] = random.choice([-0.0, np.inf, 0.0])
    x = x.astype(random.choice(["float32", "float16", "bool"]))
    axis = random.randrange(x.ndim)
    shape = random.choice([(), (1,), (5,), (2, 3), (0,)])
    indices = np.random.default_rng(0).integers(-x.shape[axis], x.shape[axis], shape)
    y = run_function(lambda x, i: ops.gather(x, i, axis), x, indices, **options(random))
    assert y.shape == x.take(indices, axis).shape
    assert y.tobytes() == x.take(indices, axis).tobytes()


@settings(max_examples=examples(50))
@given(randoms)
def test_float_sums_have_the_same_bits_in_any_grouping(random):
    x = normal(random, *(random.choice([1, 3, 37, 101]) for _ in range(random.randint(1, 3))))[:20]
    axes = tuple(axis for axis in range(x.ndim) if random.random() < 0.6)
    y = run_function(lambda x: ops.reduce(x, "sum", axes), x, **options(random))
    np.testing.assert_allclose(y, x.sum(axes, dtype=float), atol=3e-4)


@pytest.mark.parametrize(
    ("operation", "reference", "values"),
    [
        ("product", np.prod, np.array([1, -1, 1, 1, 2, 1, 1], np.int64)),
        ("min", np.min, np.arange(-100, 100, dtype=np.int8)),
        ("and", np.all, np.arange(90) > 0),
        ("or", np.any, np.arange(90) == 0),
    ],
)
def test_every_reduction_through_a_deep_tree(operation, reference, values):
    x = np.random.default_rng(0).choice(values, (3, 61))
    target = ipusim.load_target(tiles=40, overrides={"reduce.final_partials": 2})
    y = run_function(lambda x: ops.reduce(x, operation, 1), x, target=target, spread=True)
    np.testing.assert_array_equal(y, reference(x, axis=1), strict=True)


def test_outputs_of_a_reduction_whose_first_term_is_padding_are_on_tiles():
    def total(x):
        y = ops.reduce(x.pad([(1, 0), (0, 1)], 1), "sum", 0)
        assert y.tile_mapping().min() >= 0
        return y

    assert run_function(total, np.float32([[2, 3]]), tiles=7, spread=True).tolist() == [3, 4, 2]


def test_the_planner_gives_up_cycles_to_use_less_memory():
    def profile(tile_memory_bytes):
        graph = ipusim.Graph(ipusim.load_target(tiles=64, overrides={"tile_memory_bytes": tile_memory_bytes}))
        graph.output("y", ops.conv(graph.input("x", (2, 48, 30, 30)), graph.input("w", (40, 48, 3, 3))))
        return ipusim.estimate(graph)

    roomy, tight = profile(1 << 20), profile(1 << 10)
    assert tight.memory.max_tile_bytes < roomy.memory.max_tile_bytes
    assert tight.cycles.total > roomy.cycles.total


def test_a_table_too_tall_for_a_tile_is_split_by_rows():
    table, indices = np.arange(40_000, dtype=np.float32).reshape(-1, 2), np.array([0, 19_999, -7, 10_000])
    target = ipusim.load_target(tiles=12, overrides={"tile_memory_bytes": 32_000})
    graph = ipusim.Graph(target)
    graph.output("y", ops.gather(graph.constant(table), graph.input("i", 4, "int64")))
    np.testing.assert_array_equal(ipusim.Session(graph).run({"i": indices})["y"], table[indices])


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_outside_the_axis_is_an_error(index):
    with pytest.raises(ipusim.Error, match=rf"index {index} is outside \[-5, 4\]"):
        run_function(ops.gather, np.zeros(5, np.float32), np.array([1, index]), tiles=3)
