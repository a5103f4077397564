import numpy as np
import pytest
from onnx import numpy_helper, parser

import ipusim
from ipusim import expr, ops
from support.running import assert_same_bits, graph_of, run_by_the_rules, run_function, run_in_groups

HALF = np.float16
BEYOND = {"inf": np.inf, "clip": 65504, "nan": np.nan}


def model(body, x="float16[N]", y="float16[N]"):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g ({x} x) => ({y} y) {{ {body} }}')


@pytest.mark.parametrize("mode", BEYOND)
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.map(lambda x: x * x, x), [300]),
        (lambda x: ops.map(expr.exp, x), [100]),
        (lambda x: ops.reduce(x, "sum"), [6e4] * 3),
        (lambda x: ops.matmul(x[None], x[:, None]), [300] * 4),
        (lambda x: ops.cast(ops.map(lambda x: expr.cast(x, "int32") * 1000, x), HALF), [100]),
    ],
)
def test_a_result_beyond_the_range_becomes_what_was_chosen(function, x, mode):
    y = run_function(function, HALF(x), tiles=3, spread=True, half_overflow=mode)
    np.testing.assert_array_equal(y.reshape(()), HALF(BEYOND[mode]))


@pytest.mark.parametrize("mode", BEYOND)
def test_exact_infinities_and_values_in_range_are_left_alone(mode):
    x, by = np.float32([-np.inf, 1, -6e4, 65504, 1]), np.float32([2, 0, 0.5, 0.9999, 3])
    y = run_function(
        lambda x, by: ops.map(lambda x, by: x / by, x, by), x, by, tiles=2, precision="float16", half_overflow=mode
    )
    np.testing.assert_array_equal(y, HALF([-np.inf, np.inf, -BEYOND[mode], 65504, 1 / 3]))


@pytest.mark.parametrize("last", ["y = Abs(back)", "y = ReduceMax(back)"])
def test_a_fused_cast_clips(last):
    proto = model(f"half = Cast<to=10>(x) back = Cast<to=1>(half) {last}", "float[N]", "float[M]")
    assert ipusim.Session(proto, tiles=1, half_overflow="clip").run({"x": np.float32([1e6])})["y"] == 65504


def test_float16_partial_sums_clip():
    a = HALF([[300] * 64 + [-300] * 64])
    options = {"tiles": 8, "spread": True, "partials": "float16", "half_overflow": "clip"}
    assert np.isfinite(run_function(ops.matmul, a, np.abs(a.T), **options)).all()


@pytest.mark.parametrize("value", [1 + 2**-12, -1000.1, 2 - 2**-13, 3.3 * 2**-24, -(2**-27), 0.5, 65500])
def test_stochastic_rounding_picks_a_neighbour_without_bias(value):
    x = np.full(100_000, value, np.float32)
    session = ipusim.Session(model("y = Cast<to=10>(x)", "float[N]"), tiles=8, stochastic_rounding=True)
    y = session.run({"x": x})["y"].astype(np.float64)
    low, high = y.min(), y.max()
    assert low <= x[0] <= high
    assert HALF(high) == (np.nextafter(HALF(low), HALF(np.inf)) if HALF(value) != x[0] else HALF(value))
    assert abs(y.mean() - float(x[0])) <= 4 * (high - low) / 2 / np.sqrt(x.size)


def test_a_cast_fused_into_a_sum_draws_for_each_term():
    proto = model("half = Cast<to=10>(x) back = Cast<to=1>(half) y = ReduceMean(back)", "float[N]", "float[1]")
    feeds = {"x": np.full(20_000, 1 + 2**-12, np.float32)}
    outputs, _ = run_by_the_rules(graph_of(proto, feeds, tiles=4, stochastic_rounding=True), feeds)
    assert abs(outputs["y"][0] - feeds["x"][0]) < 2**-16


def test_stochastic_rounding_gives_the_same_bits_for_any_grouping():
    random = np.random.default_rng(0)
    graph = ipusim.Graph(tiles=7, spread=True, precision="float16", partials="float16", stochastic_rounding=True)
    feeds = {"a": random.normal(size=(13, 40)).astype("f"), "b": random.normal(size=(40, 11)).astype("f")}
    product = ops.matmul(*(graph.input(name, value.shape) for name, value in feeds.items()))
    scattered = graph.variable((11, 13))
    graph.set_tile_mapping(scattered, random.integers(7, size=(11, 13)))
    ops.map(lambda x: x / 3, product.transpose(), out=scattered)
    graph.output("each", scattered)
    graph.output("sums", ops.reduce(scattered, "sum", 0))
    outputs, _ = run_by_the_rules(graph, feeds)
    np.testing.assert_allclose(outputs["each"], (feeds["a"] @ feeds["b"]).T / 3, atol=0.03)


def accumulating(**options):
    graph = ipusim.Graph(tiles=2, stochastic_rounding=True, **options)
    total = graph.variable(256, HALF, initial=1024)
    with graph.record() as body:
        ops.map(lambda x: x + 0.25, total, out=total)
    graph.add(ipusim.Repeat(100, body))
    graph.output("total", total)
    return graph


def test_each_trip_and_run_draws_afresh_and_the_seed_repeats_the_draws():
    session = ipusim.Session(accumulating())
    first, second = session.run(), session.run()
    gains = first["total"].astype(float) - 1024, second["total"].astype(float) - first["total"]
    for gain in gains:  # Binomial: a mean of 25, and a deviation of 4.3.
        assert abs(gain.mean() - 25) < 1.1
        assert 3.5 < gain.std() < 5.2
    assert abs(np.corrcoef(*gains)[0, 1]) < 0.25
    assert_same_bits(run_in_groups(accumulating(), {}, 2)[0], first)
    assert (ipusim.Session(accumulating(seed=1)).run()["total"] != first["total"]).any()


def test_draws_go_on_when_the_tiles_are_built_again():
    proto = model("y = Mul(x, w)", "float[N, 64]", "float[N, 64]")
    proto.graph.initializer.append(numpy_helper.from_array(np.ones(64, np.float32), "w"))
    x = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)

    def trained(*, closing):
        options = {"tiles": 2, "precision": "float16", "stochastic_rounding": True}
        session = ipusim.TrainingSession(proto, ipusim.SGD(0.1), loss="mse", **options)
        for _ in range(3):
            session.step({"x": x}, -x)
            if closing:
                session.close()
        return session.weights()

    assert_same_bits(trained(closing=True), trained(closing=False))


def test_rounding_costs_nothing_in_the_profile():
    options = {"tiles": 8, "precision": "float16"}
    chosen = ipusim.estimate("example:mlp", **options, half_overflow="clip", stochastic_rounding=True)
    assert chosen.summary() == ipusim.estimate("example:mlp", **options).summary()
