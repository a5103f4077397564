"""`state=`: an output stays on the tiles, and is an input of the next run."""

import json

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli import main
from support.chips import check_rules, text_model
from support.models import onnxruntime_outputs
from support.running import assert_same_bits

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((8, 8), np.float32) / 3
SIGNATURE = "g (float[batch, 8] x, float[batch, 8] h, float[batch, 8] c, int64 count) => "
RECURRENT = text_model(
    SIGNATURE + "(float[batch, 8] y, float[batch, 8] h2, float[batch, 8] c2, int64 count2, float[batch, 8] old) { "
    "a = Add(x, h) p = MatMul(a, w) h2 = Tanh(p) c2 = Identity(h) old = Identity(c) count2 = Add(count, one) "
    "n = Cast<to = 1>(count2) q = MatMul(h2, w) y = Mul(q, n) }",
    w=W,
    one=np.array(1),
)
STATE = {"h2": "h", "c2": "c", "count2": "count"}
DEPLOYMENTS = [{"tiles": 1}, {"tiles": 5, "spread": True}, {"tiles": 2, "ipus": 3, "micro_batches": 2, "replicas": 2}]


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def follow(model, session, pairs, state, runs):
    """Holds each run against onnxruntime, for which the host carries the state."""
    for feeds in runs:
        expected, found = onnxruntime_outputs(model, state | feeds), session.run(feeds)
        state = {name: expected.pop(output) for output, name in pairs.items()}
        assert list(found) == list(expected)
        for name, value in (expected | state).items():
            np.testing.assert_allclose((found | session.state())[name], value, atol=1e-5, strict=True, err_msg=name)


@pytest.mark.parametrize("options", DEPLOYMENTS, ids=str)
def test_state_starts_as_zeros_and_goes_on_until_it_is_given(options):
    zeros = {"h": np.zeros((4, 8), np.float32), "c": np.zeros((4, 8), np.float32), "count": np.array(0)}
    runs = [{"x": normal(4, 8)} for _ in range(5)]
    runs[3] |= {"h": normal(4, 8)}
    session = ipusim.Session(RECURRENT, state=STATE, **options)
    assert session.state() == {}
    check_rules(session, runs[0], ipusim.Session(RECURRENT, state=STATE, **options).run(runs[0]))
    follow(RECURRENT, session, STATE, zeros, runs)


def cache_model(context):
    header = '<ir_version: 10, opset_import: ["": 24]> '
    cache = f"float[batch, 2, {context}, 16]"
    return onnx.parser.parse_model(
        f"{header} g ({cache} cache, float[batch, 2, 1, 16] key, int64[batch] at) => (float[] y, {cache} next) {{ "
        "next = TensorScatter(cache, key, at) k = Transpose<perm = [0, 1, 3, 2]>(key) y = MatMul(next, k) }"
    )


@pytest.mark.parametrize("options", DEPLOYMENTS, ids=str)
def test_a_cache_is_updated_where_it_lies(options):
    model, pairs = cache_model(6), {"next": "cache"}
    runs = [{"key": normal(4, 2, 1, 16), "at": RANDOM.integers(6, size=4)} for _ in range(4)]
    session = ipusim.Session(model, state=pairs, **options)
    follow(model, session, pairs, {"cache": np.zeros((4, 2, 6, 16), np.float32)}, runs)
    check_rules(session, runs[0], ipusim.Session(model, state=pairs, **options).run(runs[0]))


def test_updating_a_cache_costs_what_it_touches_and_no_second_copy():
    def update(context):
        profile = ipusim.estimate(cache_model(context), dims={"batch": 1}, state={"next": "cache"}, tiles=64)
        caches = [life.kind for life in profile.memory.lifetimes if life.size_bytes >= 2 * context * 16 * 4]
        assert (caches, profile.host_cycles > 0) == (["resident"], True)
        return next(step.cycles.total for step in profile.steps if step.name == "update")

    assert update(16_384) <= update(256) < 1500


def test_each_micro_batch_holds_its_own_state():
    def resident_bytes(**options):
        profile = ipusim.estimate(cache_model(64), dims={"batch": 8}, state={"next": "cache"}, tiles=4, **options)
        return profile.memory.resident_bytes.sum() // (2 * 64 * 16 * 4)

    assert (resident_bytes(), resident_bytes(micro_batches=4), resident_bytes(replicas=4)) == (8, 8, 2)


def test_state_outlives_closing_and_a_failed_run_and_keeps_its_shape():
    session, key = ipusim.Session(cache_model(6), state={"next": "cache"}, tiles=3), normal(2, 2, 1, 16)
    session.run({"key": key, "at": [0, 1]})
    before = session.state()
    session.close()
    with pytest.raises(ipusim.Error, match="write index is 6"):
        session.run({"key": key, "at": [6, 0]})
    with pytest.raises(ipusim.Error, match="write index is 6"):
        session.run({"key": key, "at": [6, 0], "cache": np.ones((2, 2, 6, 16), np.float32)})
    with pytest.raises(ipusim.Error, match="keeps its shape"):
        session.run({"key": key[:1], "at": [0]})
    assert_same_bits(session.state(), before)
    session.run({"key": key[:1], "at": [0], "cache": np.ones((1, 2, 6, 16), np.float32)})
    assert session.state()["cache"].shape == (1, 2, 6, 16)


@pytest.mark.parametrize("options", DEPLOYMENTS[::2], ids=str)
def test_training_carries_state_as_the_host_would_and_a_checkpoint_holds_it(options, tmp_path):
    def start(**keywords):
        return ipusim.TrainingSession(RECURRENT, ipusim.SGD(0.1), loss="mse", **keywords)

    plain, carrying, resumed = start(tiles=1), start(state=STATE, **options), start(state=STATE, **options)
    state = {"h": np.zeros((4, 8), np.float32), "c": np.zeros((4, 8), np.float32), "count": np.array(0)}
    for _ in range(3):
        x, labels = normal(4, 8), normal(4, 8)
        h = np.tanh((x + state["h"]) @ plain.weights()["w"])
        assert carrying.step({"x": x}, labels).loss == pytest.approx(
            plain.step(state | {"x": x}, labels).loss, rel=1e-4
        )
        state = {"h": h, "c": state["h"], "count": state["count"] + 1}
    carrying.save_checkpoint(tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    assert resumed.step({"x": x}, labels) == carrying.step({"x": x}, labels)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"absent": "h"}, "no output called absent"),
        ({"h2": "absent"}, "no input called absent"),
        ({"h2": "h", "c2": "h"}, "two outputs"),
        ({"h2": "count"}, r"h2 is float32\[4, 8\], so it cannot be the state for the input count, which is int64\[\]"),
        ({"h2": 3}, "must be the name of an input"),
    ],
)
def test_a_state_that_cannot_be_is_a_clear_error(state, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(RECURRENT, dims={"batch": 4}, state=state)


def test_a_shape_may_follow_a_state():
    model = text_model(
        "g (float[6] x, int64[2] s) => (float[] y, int64[2] t) { y = Reshape(x, s) t = Shape(z) z = Transpose(y) }"
    )
    session, x = ipusim.Session(model, state={"t": "s"}), normal(6)
    assert [session.run({"x": x, **more})["y"].shape for more in ({"s": [2, 3]}, {}, {})] == [(2, 3), (3, 2), (2, 3)]


def test_the_flag_works_with_the_check_and_the_numerics(tmp_path, capsys):
    onnx.save(RECURRENT, tmp_path / "m.onnx")
    flags = "--tiles 3 --dim batch=2 --state h2=h --state count2=count --check --numerics"
    assert main(["run", str(tmp_path / "m.onnx"), *flags.split()]) == 0
    assert "Check passed" in capsys.readouterr().err


def test_loading_takes_a_state_and_no_gradient_starts_from_one():
    session, h = ipusim.Session(RECURRENT, state=STATE, gradients=["w"], tiles=2), normal(4, 8)
    session.load({"x": h, "h": h})
    np.testing.assert_array_equal(session.state()["h"], h)
    assert not session.run({"x": h, "y.grad": 0 * h})["w.grad"].any()


def test_a_fixed_batch_keeps_each_parts_state_along_any_axis():
    text = "g (float[2, 8] x, float[1, 2, 8] h) => (float[2, 8] y, float[1, 2, 8] n) { n = Add(h, x) y = Neg(x) }"
    session, x = ipusim.Session(text_model(text), state={"n": "h"}, micro_batches=2, tiles=2), normal(4, 8)
    for _ in range(2):
        session.run({"x": x})
    np.testing.assert_array_equal(session.state()["h"], 2 * x[None], strict=True)


def test_training_by_the_command_leaves_a_short_last_batch_out(tmp_path, capsys):
    onnx.save(RECURRENT, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=normal(10, 8), labels=normal(10, 8))
    flags = "--tiles 2 --loss mse --batch-size 4 --state h2=h --state c2=c --state count2=count --json"
    assert main(["train", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "d.npz"), *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["training"]["steps"] == 2


def test_a_state_that_is_updated_in_place_can_be_another_state_too():
    model = text_model(
        "g (float[4, 8] a, float[4, 8] b, float[1, 8] x) => (float[4, 8] y, float[4, 8] a2, float[4, 8] b2) { "
        "y = Neg(b) a2 = ScatterND(a, row, x) b2 = Identity(a2) }",
        row=np.array([[2]]),
    )
    pairs, zeros = {"a2": "a", "b2": "b"}, np.zeros((4, 8), np.float32)
    with ipusim.Session(model, tiles=2, state=pairs) as session:
        follow(model, session, pairs, {"a": zeros, "b": zeros}, [{"x": normal(1, 8)} for _ in range(2)])
