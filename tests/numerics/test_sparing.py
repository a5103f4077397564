"""Where errors grow, and the `keep_float32` that is suggested against them."""

import json

import numpy as np
import pytest

import ipusim
from ipusim.ir.operators import Origin
from ipusim.numerics.naming import patterns_for
from ipusim.numerics.search import MOST_TRIALS
from support import decoders
from support.chips import text_model
from support.models import onnxruntime_outputs

HALF = {"tiles": 2, "precision": "float16", "fuse": False}
X = np.random.default_rng(0).uniform(1, 2, (4, 32)).astype(np.float32)
CANCELLING = "a = Sin(x) up = Add(a, k) down = Sub(up, k) b = Cos(x) y = Mul(down, b)"


def model_of(body, shape="[4, 32]", **weights):
    weights = {name: np.asarray(value, np.float32) for name, value in weights.items()}
    return text_model(f"g (float{shape} x) => (float{shape} y) {{ {body} }}", **weights)


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def half(values):
    return values.astype(np.float16).astype(np.float64)


def suggested(model, x=X, **options):
    """The search, after checking its figures against sessions of their own and onnxruntime."""
    feeds = {"x": x}
    sparing, expected = ipusim.Session(model, **options).numerics(feeds).sparing, onnxruntime_outputs(model, feeds)["y"]
    assert len(sparing.trials) <= MOST_TRIALS
    for trial in (sparing.before, sparing.suggestion):
        session = ipusim.Session(model, **options | {"keep_float32": trial.keep_float32})
        y, summary = session.run(feeds)["y"], session.profile.summary()
        assert trial.not_finite == np.count_nonzero(~np.isfinite(y))
        assert trial.error == (np.inf if trial.not_finite else pytest.approx(distance(y, expected), abs=1e-5))
        assert (trial.cycles, trial.total_ipus) == (summary["cycles"]["total"], summary["target"]["ipus"])
        assert (trial.max_tile_bytes, trial.fits) == (summary["memory"]["max_tile_bytes"], True)
    return sparing


def test_a_subtraction_that_cancels_amplifies_what_an_earlier_node_rounded():
    session = ipusim.Session(model_of("up = Add(x, k) down = Sub(up, k) y = Neg(down)", k=1000), **HALF)
    numerics, x = session.numerics({"x": half(X).astype(np.float32)}, suggest=False), half(X)
    (node,) = numerics.amplifiers
    assert (node.name, node.inherited_from, numerics.sparing) == ("down", "up", None)
    assert node.inherited == pytest.approx(distance(half(x + 1000), x + 1000), rel=1e-3)
    assert node.amplification == pytest.approx(np.linalg.norm(x + 1000) / np.linalg.norm(x), rel=1e-3)


@pytest.mark.parametrize(
    ("body", "x", "function"),
    [("y = Exp(x)", X + 8, np.exp), ("y = Reciprocal(x)", np.append(X, np.float32(2e-7)), np.reciprocal)],
)
def test_large_exponents_and_small_divisors_amplify(body, x, function):
    x = x.reshape(-1)
    session = ipusim.Session(model_of(body, "[n]"), **HALF)
    rows = {node.name: node for node in session.numerics({"x": x}, suggest=False).nodes}
    expected = distance(function(half(x)), function(np.float64(x))) / distance(half(x), x)
    assert expected > 9
    assert rows["y"].amplification == pytest.approx(expected, rel=1e-2)


def test_a_slice_that_is_further_off_than_its_whole_is_not_amplified():
    body = "a = Mul(x, x) big, small = Split<num_outputs = 2>(a) y = Neg(small)"
    model = text_model(f"g (float[2] x) => (float[1] y) {{ {body} }}")
    numerics = ipusim.Session(model, **HALF).numerics({"x": np.float32([1, 3e-4])}, suggest=False)
    y = next(node for node in numerics.nodes if node.name == "y")
    assert y.inherited == y.error > 0.1
    assert not numerics.amplifiers


def test_the_node_that_rounds_is_spared_and_not_the_one_that_cancels():
    sparing = suggested(model_of(CANCELLING, k=1000), **HALF)
    assert sparing.suggestion.keep_float32 == ("up",)
    assert sparing.suggestion.error < sparing.usual_error < sparing.before.error / 10
    assert sparing.faults is None


def test_a_node_that_is_exact_only_on_rounded_operands_is_spared_too():
    model = model_of("up = Add(x, k) same = Relu(up) y = Sub(same, k)", k=1000)
    assert sorted(suggested(model, **HALF).suggestion.nodes) == ["same", "up"]


def test_a_wildcard_stands_for_no_other_node():
    names = [f"/{layer}/{part}" for layer in (0, 1, 2, 10) for part in ("out", "attention/out", "in")]
    nodes = [Origin(name, "MatMul", number) for number, name in enumerate(names)]
    assert patterns_for(names[::3], nodes) == ["/?/out", "/10/out"]
    assert patterns_for(names[2::3], nodes) == ["/*/in"]
    assert patterns_for(names[5::3], nodes) == names[5::3]


def test_given_patterns_stay_and_an_input_is_spared_through_its_reader():
    model = model_of("a = Sub(x, k) b = Sin(a) y = Neg(b)", k=1000)
    assert suggested(model, X + 1000, **HALF, keep_float32="[y]").suggestion.keep_float32 == ("[y]", "a")


def test_overflows_behind_the_first_are_spared_too_and_layers_share_a_wildcard():
    layers = " ".join(f"square{n} = Mul(h{n}, h{n}) h{n + 1} = Sqrt(square{n})" for n in range(4))
    sparing = suggested(model_of(f"h0 = Neg(x) {layers} y = Neg(h4)"), 200 * X, **HALF)
    assert sparing.before.not_finite > 0
    assert (sparing.suggestion.keep_float32, len(sparing.suggestion.nodes), sparing.faults) == (("square*",), 4, ())


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["inf", "clip", "nan"])
def test_a_chain_of_very_low_values_is_spared_whatever_overflow_gives(mode):
    chain = " ".join(f"v{n + 1} = Add(v{n}, x)" for n in range(6))
    model = model_of(f"v0 = Mul(x, k) {chain} y = Div(v6, k)", k=-60_000)
    sparing = suggested(model, **HALF, half_overflow=mode)
    assert (sparing.suggestion.keep_float32, sparing.faults) == (("v*",), ())


def test_a_nan_is_traced_to_the_nodes_that_flushed_its_operands():
    model = model_of("a = Neg(x) s = Mul(a, a) t = Mul(a, x) d = Div(s, t) y = Atan(d)", "[3]")
    sparing = suggested(model, np.float32([1, 2, 2**-16]), **HALF)
    assert (sorted(sparing.suggestion.nodes), sparing.before.not_finite, sparing.faults) == (["s", "t"], 1, ())


def outlying():
    """The first row of a weight is huge and meets only zeros, so it takes the precision of all the others."""
    random = np.random.default_rng(1)
    weights = {name: random.standard_normal((32, 32)) / 6 for name in ("u", "v", "w")}
    weights["v"][0], weights["u"][:, 0] = 30, 0
    return model_of("a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w)", **weights)


@pytest.mark.parametrize("kind", ["int8", pytest.param("int4", marks=pytest.mark.thorough)])
def test_the_one_product_that_quantising_harms_is_spared(kind):
    sparing = suggested(outlying(), tiles=2, quantize=kind)
    assert sparing.suggestion.keep_float32 == ("b",)
    assert sparing.suggestion.max_tile_bytes > sparing.before.max_tile_bytes


def test_what_does_not_fit_is_not_suggested():
    options = {"tiles": 1, "quantize": "int8", "precision": "float16"}
    needed_bytes = ipusim.estimate(outlying(), **options).memory.max_tile_bytes
    target = ipusim.load_target("gc200", overrides={"tile_memory_bytes": needed_bytes + 64})
    sparing = ipusim.Session(outlying(), target=target, **options).numerics({"x": X}).sparing
    assert sparing.before.fits
    assert (sparing.trials[0].nodes, sparing.trials[0].fits, sparing.suggestion) == (("b",), False, None)


@pytest.mark.thorough
def test_an_error_from_very_many_nodes_gets_no_suggestion_after_few_trials():
    layers = " ".join(f"up{n} = Add(x, k{n}) d{n} = Sub(up{n}, k{n})" for n in range(80))
    total = f"y = Sum({', '.join(f'd{n}' for n in range(80))})"
    model = model_of(f"{layers} {total}", **{f"k{n}": 1100 + n for n in range(80)})
    sparing = ipusim.Session(model, **HALF).numerics({"x": X}).sparing
    assert sparing.suggestion is None
    assert [len(trial.nodes) for trial in sparing.trials] == [1, 2, 4, 8, 16]


@pytest.mark.parametrize("options", [HALF, {"tiles": 2, "quantize": "int4"}, {"tiles": 2}])
def test_nothing_is_run_again_for_an_error_that_is_usual(options):
    tasks, model = set(), model_of("a = MatMul(x, w) y = Tanh(a)", w=np.random.default_rng(0).random((32, 32)) / 32)
    numerics = ipusim.Session(model, progress=lambda task, *_: tasks.add(task), **options).numerics({"x": X})
    assert (numerics.sparing, numerics.amplifiers) == (None, ())
    assert not any("running" in task.lower() for task in tasks)


def test_an_error_that_fusion_avoids_gets_no_suggestion():
    sparing = ipusim.Session(model_of(CANCELLING, k=1000), **HALF | {"fuse": True}).numerics({"x": X}).sparing
    assert sparing.before.error < sparing.usual_error
    assert (sparing.trials, sparing.suggestion) == ((), None)


def test_a_search_shows_progress_and_leaves_the_session_alone():
    tasks = set()
    session = ipusim.Session(model_of(CANCELLING, k=1000), progress=lambda task, *_: tasks.add(task), **HALF)
    y, profile = session.run({"x": X})["y"], session.profile
    summary = json.loads(json.dumps(session.numerics({"x": X}).summary(), allow_nan=False))
    assert summary["sparing"]["suggestion"]["flags"] == "--keep-float32 up"
    assert "Trial 1 of --keep-float32: running" in tasks
    assert session.profile is profile
    np.testing.assert_array_equal(session.run({"x": X})["y"], y)


def test_a_run_that_fails_ends_the_search_and_keeps_the_diagnosis():
    def progress(task, *_):
        if task.startswith("Trial"):
            raise ipusim.Error("no room")

    numerics = ipusim.Session(model_of(CANCELLING, k=1000), progress=progress, **HALF).numerics({"x": X})
    assert (numerics.sparing.failure, numerics.sparing.suggestion) == ("no room", None)
    assert numerics.amplifiers[0].name == "down"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"ipus": 2, "micro_batches": 2, "replicas": 2},
        {"ipus": "auto", "stochastic_rounding": True},
        {"tensor_parallel": 2},
        {"offload": "weights"},
    ],
)
def test_the_figures_hold_on_several_chips_and_off_them(options):
    model = model_of("a = MatMul(x, w) up = Add(a, k) y = Sub(up, k)", "[batch, 32]", k=1000, w=np.eye(32))
    assert suggested(model, **HALF, **options).suggestion.nodes == ("up",)


@pytest.mark.thorough
def test_a_gradient_is_spared_by_the_name_of_its_node():
    model, x = model_of("a = Sqrt(x) y = Mul(a, k)", k=1000), X * np.float32(1e-4)
    x[0, 0] = 2**-16
    sparing = ipusim.Session(model, gradients=["x"], **HALF).numerics({"x": x}).sparing
    assert (sparing.before.not_finite, sparing.suggestion.keep_float32) == (1, ("a",))
    gradient = ipusim.Session(model, gradients=["x"], keep_float32="a", **HALF).run({"x": x})["x.grad"]
    assert distance(gradient, 500 / np.sqrt(x)) <= sparing.suggestion.error + 1e-6 < sparing.usual_error


@pytest.mark.thorough
def test_outputs_that_are_integers_count_by_the_share_that_differ():
    body = "up = Add(x, k) y = ArgMax<axis = 1, keepdims = 0>(up)"
    model, x = text_model(f"g (float[4, 32] x) => (int64[4] y) {{ {body} }}", k=np.float32(1000)), X
    sparing = ipusim.Session(model, **HALF).numerics({"x": x}).sparing
    assert sparing.before.error == np.mean(half(half(x) + 1000).argmax(1) != x.argmax(1)) > 0
    assert (sparing.suggestion.nodes, sparing.suggestion.error) == (("up",), 0)


@pytest.mark.thorough
def test_a_decoder_gets_the_promised_logits_and_cycles(tmp_path):
    weights = decoders.load_file(path := decoders.copied("qwen3", tmp_path) / "model.safetensors")
    for name in ("up", "gate"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"] *= 1000
    decoders.save_file(weights, path)
    options = {"batch_size": 3, "precision": "float16"}
    sparing = decoders.session(tmp_path, **options).numerics(decoders.PROMPTS).sparing
    after = sparing.suggestion
    assert sparing.before.not_finite > after.not_finite == 0
    assert sparing.faults == ()
    spared = decoders.session(tmp_path, **options, keep_float32=after.keep_float32)
    logits = (decoders.greedy(each, steps=1) for each in (spared, decoders.session(tmp_path, batch_size=3)))
    assert after.error == pytest.approx(distance(*(x - x.mean(-1, keepdims=True) for x in logits)), rel=1e-3)
    estimate = spared.estimate()
    assert (after.prefill_cycles, after.cycles) == (estimate.prefill.cycles.total, estimate.decode.cycles.total)
    assert after.max_tile_bytes == max(each.memory.max_tile_bytes for each in (estimate.prefill, estimate.decode))
