"""Models spread over chips, pipelined and replicated."""

import itertools

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.examples.bert import bert
from ipusim.examples.builder import Builder
from ipusim.examples.llama import llama
from support.chips import check_timeline, feeds_for, residual_network, run_on_chips, text_model
from support.effort import examples
from support.models import onnxruntime_outputs
from support.running import assert_same_bits

SMALL = {"tiles": 3, "spread": True}


def chips_of(profile):
    """The chips on which each operator computes."""
    found = {}
    for step in profile.steps:
        for row, _ in step.shares:
            found.setdefault(profile.operators[row].name, set()).update(step.chips)
    return found


@settings(max_examples=examples(25), phases=[Phase.generate])
@given(
    ipus=st.integers(1, 4),
    micro_batches=st.sampled_from([1, 2, 3, 8]),
    replicas=st.integers(1, 3),
    gradients=st.sampled_from([(), ("x", "mask", "w0", "w3", "head")]),
    passes=st.fixed_dictionaries(dict.fromkeys(("fuse", "in_place", "recompute"), st.booleans())),
    pins=st.dictionaries(st.sampled_from(["p0", "t1", "m2", "p4", "y"]), st.integers(0, 3), max_size=2),
)
def test_any_deployment_gives_one_chips_values_by_the_rules(ipus, micro_batches, replicas, gradients, passes, pins):
    model, feeds, pins = residual_network(), feeds_for(micro_batches * replicas), {n: c % ipus for n, c in pins.items()}
    deployment = {"ipus": ipus, "micro_batches": micro_batches, "replicas": replicas, "pins": pins}
    outputs, profile = run_on_chips(model, feeds, gradients=gradients, **deployment, **passes, **SMALL)
    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-5)
    for name, value in ipusim.Session(model, gradients=gradients, tiles=1).run(feeds).items():
        np.testing.assert_allclose(outputs[name], value, rtol=1e-4, atol=1e-5, strict=True)
    assert profile.summary()["target"]["ipus"] == ipus * replicas
    assert all(chips_of(profile)[name] == {chip} for name, chip in pins.items())


def test_layers_keep_their_order_and_are_balanced():
    profile = ipusim.estimate(residual_network(12, 64), dims={"batch": 64}, tiles=4, ipus=3)
    assert [chips_of(profile)[f"p{n}"] for n in range(12)] == [{n // 4} for n in range(12)]
    assert profile.cycles.total > ipusim.estimate(residual_network(12, 64), dims={"batch": 64}, tiles=4).cycles.total


def test_memory_overrules_the_balance_of_cycles():
    """The tables take little time and much memory."""
    tables = {name: np.ones((600, 32), np.float32) for name in "abc"}
    text = "g (int64[n] i) => (float[n, 32] y) { p = Gather(a, i) q = Gather(b, i) r = Gather(c, i) h0 = Sum(p, q, r)"
    text += "".join(f" h{n + 1} = MatMul(h{n}, w)" for n in range(30)) + " y = Tanh(h30) }"
    model = text_model(text, w=np.eye(32, dtype=np.float32), **tables)
    tight = ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 50_000})
    assert chips_of(ipusim.estimate(model, dims={"n": 8}, tiles=4, ipus=3))["r"] == {0}
    profile = ipusim.estimate(model, dims={"n": 8}, target=tight, ipus=3)
    assert profile.memory.fits
    assert (chips_of(profile)["p"], chips_of(profile)["r"]) == ({0}, {1})


def test_unpinned_layers_follow_a_pin():
    profile = ipusim.estimate(residual_network(), dims={"batch": 2}, ipus=2, pins={"?1": 1}, **SMALL)
    assert [chips_of(profile)[f"p{n}"] for n in range(6)] == [{0}, *[{1}] * 5]


def test_a_link_costs_what_the_target_says():
    model = text_model("g (float[n, 4096] x) => (float[n, 4096] y) { a = Tanh(x) y = Exp(a) }")
    link = {"link.bytes_per_second": 1e9, "link.latency_seconds": 2e-6, "link.hop_seconds": 1e-6, "link.sync_cycles": 7}
    target = ipusim.load_target(overrides=link | {"clock_hz": 1e9, "exchange.setup_cycles": 0, "link.topology": "line"})
    profile = ipusim.estimate(model, dims={"n": 2}, target=target, ipus=4, pins={"a": 0, "y": 3})
    (step,) = (step for step in profile.steps if step.link_bytes)
    assert (step.chips, step.link_bytes) == ((0, 3), 32768)
    assert step.cycles == (0, pytest.approx(32768 + 2000 + 2 * 1000, abs=1), 7)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("r = Gather(a, seven) y = Exp(r)", 1),
        ("r = Gather(a, seven) s = Gather(a, nine) y = Mul(r, s)", 2),
        ("r = Gather(a, seven) s = Gather(a, both) y = Mul(r, s)", 2),
        ("t = Transpose(a) r = Gather<axis = 1>(t, nine) e = Expand(r, shape) y = Exp(e)", 1),
        ("r = Gather(a, seven) y = Mul(a, r)", 12),
    ],
)
def test_only_the_elements_that_are_read_cross_a_link(body, rows):
    constants = {"seven": np.array(7), "nine": np.array(9), "both": np.array([7, 9]), "shape": np.array([3, 20])}
    model = text_model(f"g (float[12, 20] x) => (float[] y) {{ a = Tanh(x) {body} }}", **constants)
    feeds = {"x": np.random.default_rng(0).standard_normal((12, 20), np.float32)}
    outputs, profile = run_on_chips(model, feeds, ipus=2, pins={"a": 0, "y": 1}, **SMALL)
    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-5)
    assert profile.summary()["link_bytes"] == rows * 20 * 4


def test_a_pipeline_of_even_stages_has_the_textbook_bubbles():
    free_links = {"link.bytes_per_second": 1e15, "link.latency_seconds": 0, "link.sync_cycles": 0}
    layers = "".join(f"p{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(p{n}) " for n in range(16))
    weights = {f"w{n}": np.eye(128, dtype=np.float32) for n in range(16)}
    model = text_model(f"g (float[batch, 128] h0) => (float[batch, 128] h16) {{ {layers} }}", **weights)
    target = ipusim.load_target(tiles=4, overrides=free_links)
    for count in (1, 4, 32):
        profile = ipusim.estimate(model, dims={"batch": 64 * count}, target=target, ipus=4, micro_batches=count)
        check_timeline(profile)
        summary = profile.summary()
        assert summary["bubble_share"] == pytest.approx(3 / (count + 3), abs=0.02)
        assert summary["latency_seconds"] == pytest.approx(summary["seconds"] * 4 / (count + 3), rel=0.1)
        assert summary["samples_per_second"] == 64 * count / summary["seconds"]


def test_early_chips_stash_activations_for_the_micro_batches_in_flight():
    def stashes(count):
        options = {"dims": {"batch": 8 * count}, "tiles": 2, "ipus": 3, "micro_batches": count}
        lives = ipusim.estimate(residual_network(), gradients=["w0"], **options).memory.lifetimes
        return [max(life.copies for life in lives if life.chip == chip) for chip in (0, 1, 2)]

    assert (stashes(2), stashes(16)) == ([2, 2, 1], [4, 3, 1])


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 4}], ids=["one chip", "pipeline"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_recomputing_trades_cycles_for_memory_and_changes_no_bit(options, precision):
    """With ample memory, since the planner slices products where it is short."""
    model, feeds = residual_network(24), feeds_for(1024)
    target = ipusim.load_target(tiles=2, overrides={"tile_memory_bytes": 4_000_000})
    options = {"gradients": ["w0", "w12"], "target": target, "precision": precision, **options}
    kept, again = (ipusim.Session(model, recompute=flag, **options) for flag in (False, True))
    assert_same_bits(again.run(feeds), kept.run(feeds))
    assert again.profile.memory.max_tile_bytes < 0.7 * kept.profile.memory.max_tile_bytes
    assert 1.1 < again.profile.cycles.total / kept.profile.cycles.total < 1.6


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 2, "replicas": 2}], ids=str)
def test_recomputing_draws_a_dropout_mask_again_from_its_seed(options):
    body = "".join(f"d{n} = Dropout(h{n}, half, on) p{n} = Mul(d{n}, w) h{n + 1} = Tanh(p{n}) " for n in range(12))
    constants = {"half": np.array(0.1, np.float32), "on": np.array(True), "w": np.full(8, 1.5, np.float32)}
    model = text_model(f"g (float[n, 8] h0) => (float[n, 8] h12) {{ {body} }}", **constants)
    kept, again = (ipusim.Session(model, gradients=["w"], tiles=2, recompute=flag, **options) for flag in (False, True))
    feeds = {"h0": np.ones((16, 8), np.float32)}
    for _ in range(2):
        assert_same_bits(again.run(feeds), kept.run(feeds))
    profile = again.profile
    assert any(
        step.name == "random" and profile.operators[step.operator].type == "DropoutRecompute" for step in profile.steps
    )


def test_each_replica_and_micro_batch_draws_its_own_numbers():
    model = text_model("g (float[n, 4] x) => (float[n, 4] y) { r = RandomUniformLike(x) y = Add(x, r) }")
    outputs, _ = run_on_chips(model, {"x": np.zeros((6, 4), np.float32)}, replicas=2, micro_batches=3, **SMALL)
    assert len(np.unique(outputs["y"])) == 24


def test_auto_finds_the_fewest_chips_and_the_advice_offers_them():
    target, model = ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 24_000}), residual_network(12, 64)
    fits = (
        n for n in itertools.count(1) if ipusim.estimate(model, dims={"batch": 2}, target=target, ipus=n).memory.fits
    )
    fewest = next(fits)
    assert fewest > 2
    auto = ipusim.estimate(model, dims={"batch": 2}, target=target, ipus="auto")
    assert auto.summary() == ipusim.estimate(model, dims={"batch": 2}, target=target, ipus=fewest).summary()
    with pytest.raises(ipusim.DoesNotFitError, match=f"--ipus {fewest} "):
        ipusim.Session(model, target=target).run(feeds_for(2, 64))


def test_auto_gives_up_where_more_chips_do_not_help():
    profile = ipusim.estimate(residual_network(2), dims={"batch": 100_000}, tiles=2, ipus="auto")
    assert not profile.memory.fits
    assert profile.chip.ipus <= len(residual_network(2).graph.node)


def test_a_table_too_large_for_a_chip_is_split_in_both_its_uses():
    table = np.random.default_rng(0).standard_normal((1000, 48), np.float32)
    model = text_model(
        "g (int64[n] ids) => (float[n, 1000] y) { e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }",
        table=table,
    )
    target, feeds = ipusim.load_target(tiles=2, overrides={"tile_memory_bytes": 64_000}), {"ids": np.array([0, 999, 7])}
    assert table.nbytes > 2 * 64_000
    outputs, profile = run_on_chips(model, feeds, target=target, ipus="auto")
    assert profile.memory.fits
    np.testing.assert_allclose(outputs["y"], table[feeds["ids"]] @ table.T, atol=1e-4)
    pinned = chips_of(ipusim.estimate(model, feeds, target=target, ipus=3, pins={"y": 2}))
    assert {min(chips) for name, chips in pinned.items() if name.startswith("y (piece")} == {2}


def test_only_what_holds_the_batch_is_split():
    """The table is as long as the batch by chance, the offsets are optional, and the output's shape is not declared."""
    signature = "g (float[rows, 3] table, int64[batch] i, float[batch, 1] offsets) => (float[] y)"
    model = text_model(f"{signature} {{ e = Gather(table, i) y = Add(e, offsets) }}", offsets=np.zeros((1, 1), "f"))
    table, offsets = np.arange(12, dtype="f").reshape(4, 3), np.arange(4, dtype="f")[:, None]
    feeds = {"table": table, "i": np.array([3, 0, 0, 2]), "offsets": offsets}
    outputs, _ = run_on_chips(model, feeds, micro_batches=4, **SMALL)
    np.testing.assert_array_equal(outputs["y"], table[feeds["i"]] + offsets, strict=True)


def test_a_loop_stays_on_the_chip_of_what_it_carries():
    body = (
        "b (int64 i, bool c, float[n, 3] h) => (bool d, float[n, 3] k) { d = Identity(c) m = MatMul(h, w) k = Tanh(m) }"
    )
    nodes = f"a = Tanh(x) p = MatMul(a, w) l = Loop(trips, on, p) <body = {body}> y = MatMul(l, w)"
    weights = {"w": np.eye(3, dtype="f") * 1.5, "on": np.array(True), "trips": np.array(9)}
    model, feeds = (
        text_model(f"g (float[n, 3] x) => (float[n, 3] y) {{ {nodes} }}", **weights),
        {"x": np.eye(4, 3, dtype="f")},
    )
    outputs, profile = run_on_chips(model, feeds, ipus=2, micro_batches=2, **SMALL)
    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-5)
    assert [step.trips for step in profile.steps if step.link_bytes] == [2]


def test_a_fixed_batch_is_that_of_one_part():
    model = text_model("g (float[2, 3] x) => (float[2, 3] y) { a = Tanh(x) y = Softmax(a) }")
    x = np.random.default_rng(0).standard_normal((12, 3), np.float32)
    outputs, _ = run_on_chips(model, {"x": x}, ipus=2, micro_batches=3, replicas=2, **SMALL)
    expected = [onnxruntime_outputs(model, {"x": part})["y"] for part in np.split(x, 6)]
    np.testing.assert_allclose(outputs["y"], np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize("limit", [0.5, 40.0])
def test_all_chips_follow_a_loop_and_a_branch_that_depend_on_data(limit):
    def build(graph):
        x = graph.input("x", 6)
        with graph.scope("start"):
            value, other = ops.map(lambda x: x + 1, x), ops.map(lambda x: x * 2, x)
        with graph.scope("test"):
            going = ops.map(lambda v: v < limit, value[0])
        with graph.record() as body:
            ops.map(lambda v, o: v * 2 + o, value, other, out=value)
            ops.map(lambda v: v < limit, value[0], out=going)
        graph.add(ipusim.RepeatWhile(going, body))
        with graph.record() as then:
            ops.map(lambda o: -o, other, out=other)
        graph.add(ipusim.If(ops.map(lambda v: v > 10, value[0]), then))
        graph.output("y", ops.map(lambda v, o: v + o, value, other))

    feeds = {"x": np.arange(1, 7, dtype=np.float32)}
    outputs, profile = run_on_chips(build, feeds, ipus=3, pins={"start": 0, "test": 2}, **SMALL)
    assert_same_bits(outputs, ipusim.Session(build, **SMALL).run(feeds))
    assert profile.exact


@pytest.mark.parametrize(
    "model", [bert(Builder("bert", 0), 2, 64), llama(Builder("llama", 0), 2, 128, 96, 50)], ids=["bert", "llama"]
)
def test_small_forms_of_the_large_examples_match_onnxruntime_in_a_pipeline(model):
    session = ipusim.Session(model, dims={"batch": 3}, tiles=16, ipus=4, micro_batches=3)
    feeds = session.random_inputs()
    outputs, expected = session.run(feeds), onnxruntime_outputs(model, feeds)
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-4 if value.dtype == np.float32 else 2e-3, strict=True)
    assert all(session.profile.busy_cycles())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("(float[n] x) => (float[n] y) { y = Exp(x) }", {"ipus": 0}, "auto or a whole number from 1 to 1,024"),
        ("(float[n] x) => (float[n] y) { y = Exp(x) }", {"ipus": 2, "pins": {"y": 2}}, "chip of y must be .* 0 to 1"),
        ("(float[n] x) => (float[n] y) { y = Exp(x) }", {"ipus": 2, "pins": {"z*": 1}}, "no node .* matches the pin"),
        ("(float[n] x) => (float[n] y) { y = Exp(x) }", {"replicas": 3}, "batch of 4, which is no multiple of the 3"),
    ],
)
def test_what_cannot_be_spread_is_refused_with_the_cause(text, options, message):
    dims = {name: 4 for name in ("n", "n_2", "n_batch") if name in text}
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(text_model(f"g {text}"), dims=dims, **options)
