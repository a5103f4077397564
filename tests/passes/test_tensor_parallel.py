from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim.ir.sharding import part_of, source_strides
from ipusim.kernels.access import read_view
from ipusim.layout.views import Variable, View, concatenate
from support.chips import run_on_chips, text_model
from support.effort import examples
from support.models import onnxruntime_outputs
from support.running import assert_same_bits
from support.systems import language_model, tokens, weights_for

SMALL = {"tiles": 3, "spread": True}


def collectives(profile):
    kinds = ("AllReduce", "AllGather", "ReduceScatter", "OwnShare")
    return Counter(operator.type for operator in profile.operators if operator.type in kinds)


def two_layers(width, batch):
    """Its weights are in a file that an estimate never opens."""
    tensor = f"float[{batch}, {width}]"
    model = text_model(f"g ({tensor} x) => ({tensor} y) {{ a = MatMul(x, v) h = Relu(a) y = MatMul(h, w) }}")
    for name in "vw":
        weight = model.graph.initializer.add(name=name, dims=(width, width), data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent")
    return model


def test_two_large_layers_are_quicker_and_smaller_on_four_chips(tmp_path):
    (tmp_path / "model.onnx").write_bytes(two_layers(8192, 64).SerializeToString())
    one, four = (ipusim.estimate(tmp_path / "model.onnx", tensor_parallel=count) for count in (1, 4))
    assert four.cycles.total < one.cycles.total
    assert four.memory.max_tile_bytes <= 0.6 * one.memory.max_tile_bytes
    assert collectives(four) == {"AllReduce": 1}
    assert four.summary()["link_bytes"] == 2 * 3 * 64 * 8192 * 4


@pytest.mark.parametrize("chips", [2, 3])
def test_a_transformer_takes_two_all_reduces_a_layer_each_way(chips):
    def counted(layers, **options):
        session = ipusim.TrainingSession(language_model(layers), ipusim.SGD(), dims={"batch": 2}, **options, **SMALL)
        return collectives(session.estimate())

    few, more = (counted(layers, tensor_parallel=chips) for layers in (1, 3))
    assert more - few == {"AllReduce": 2 * 4}
    assert set(few) == {"AllReduce"}


def test_gradients_that_are_added_are_reduced_once():
    model = text_model(
        """g (float[4, 6] x) => (float[4, 6] y) {
            a = MatMul(x, p) b = MatMul(x, q) c = MatMul(x, r) s = Mul(a, b) t = Mul(s, c) y = MatMul(t, w) }""",
        **weights_for(p=(6, 8), q=(6, 8), r=(6, 8), w=(8, 6)),
    )
    feeds = {"x": np.random.default_rng(0).standard_normal((4, 6), np.float32)}
    outputs, profile = run_on_chips(model, feeds, tensor_parallel=2, gradients=["x", "q", "w"], **SMALL)
    for name, value in ipusim.Session(model, gradients=["x", "q", "w"], tiles=1).run(feeds).items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-5, strict=True)
    assert profile.summary()["link_bytes"] == 2 * 2 * feeds["x"].nbytes


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_draws_what_one_chip_would(recompute):
    found = []
    for chips in (1, 3):
        options = {"tensor_parallel": chips, "recompute": recompute, **SMALL}
        with ipusim.TrainingSession(language_model(dropout=True), ipusim.SGD(0.1), **options) as session:
            found.append(([session.step(*tokens(2, seed)).loss for seed in range(2)], session.weights()))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-5)
    for name, value in found[0][1].items():
        np.testing.assert_allclose(found[1][1][name], value, atol=1e-5)


def test_an_index_outside_a_table_that_is_shared_by_rows_is_still_an_error():
    feeds, labels = tokens(1)
    with ipusim.TrainingSession(language_model(), ipusim.SGD(), tensor_parallel=2, **SMALL) as session:
        assert session.step({"ids": feeds["ids"] - 36}, labels, learning_rate=0) == session.step(feeds, labels)
        with pytest.raises(ipusim.Error, match=r"outside \[-36, 35\]"):
            session.step({"ids": feeds["ids"] + 36}, labels)


@pytest.mark.parametrize("offload", [(), ["cache", "weights"]])
def test_a_cache_is_shared_by_heads_and_can_be_given_and_read_whole(offload):
    model = text_model(
        """g (float[4, 5, 3] cache, float[1, 12] x, int64[4, 1, 3] at) => (float[4, 5, 3] newer, float[4, 5, 1] y) {
            k = MatMul(x, w) row = Reshape(k, heads) newer = ScatterElements<axis = 1>(cache, at, row)
            column = Transpose<perm = [0, 2, 1]>(row) y = MatMul(newer, column) }""",
        heads=np.array([4, 1, 3]),
        **weights_for(w=(12, 12)),
    )
    random = np.random.default_rng(0)
    cache = random.standard_normal((4, 5, 3), np.float32)
    with ipusim.Session(model, state={"newer": "cache"}, tensor_parallel=2, offload=offload, **SMALL) as session:
        for step in range(3):
            feeds = {"x": random.standard_normal((1, 12), np.float32), "at": np.full((4, 1, 3), step)}
            found = session.run(feeds | ({"cache": cache} if step == 0 else {}))
            expected = onnxruntime_outputs(model, feeds | {"cache": cache})
            np.testing.assert_allclose(found["y"], expected["y"], atol=1e-5)
            cache = expected["newer"]
        np.testing.assert_allclose(session.state()["cache"], cache, atol=1e-5, strict=True)
    held = session.profile.summary()["memory"]["offchip_bytes"]
    assert held == (cache.nbytes + 12 * 12 * 4) * bool(offload)


def test_a_checkpoint_goes_on_under_another_sharing(tmp_path):
    options = {"optimizer": ipusim.Adam(0.01), "precision": "float16", "replicas": 2, **SMALL}
    spread = {"tensor_parallel": 2, "shard_optimizer": True, "offload": "optimizer"}
    with ipusim.TrainingSession(language_model(), **options, **spread) as first:
        first.step(*tokens(2))
        first.save_checkpoint(tmp_path / "saved")
    with ipusim.TrainingSession(language_model(), **options) as second:
        second.load_checkpoint(tmp_path / "saved")
        assert_same_bits(second.weights(), first.weights())
        assert second.step(*tokens(2, 1)).loss == pytest.approx(first.step(*tokens(2, 1)).loss, rel=5e-3)


def test_what_cannot_be_shared_is_an_error_or_a_note():
    model = text_model(
        "g (float[2, 5] x) => (float[2, 6] y) { a = MatMul(x, v) y = MatMul(a, w) }", **weights_for(v=(5, 7), w=(7, 6))
    )
    with pytest.raises(ipusim.Error, match=r"cannot be spread over 4 chips by tensor parallelism.*multiple of 4"):
        ipusim.estimate(model, tensor_parallel=4)
    assert (
        "leaves 1 product(s) whole on every chip; the first is in a"
        in ipusim.estimate(model, tensor_parallel=2).notes[-1]
    )
    with pytest.raises(ipusim.Error, match="past the limit of 1024 chips"):
        ipusim.estimate(model, tensor_parallel=64, ipus=4, replicas=8)


@st.composite
def views(draw):
    """A chain of steps on one variable."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 12]), min_size=1, max_size=3)))
    view = View.of(Variable(0, "x", shape, np.dtype(np.int64), np.dtype(np.int64)))
    for kind in draw(st.lists(st.sampled_from("tsrbcpf"), max_size=4)):
        axis = draw(st.integers(0, len(view.shape) - 1))
        size = view.shape[axis]
        if kind == "t":
            view = view.transpose(tuple(draw(st.permutations(range(len(view.shape))))))
        elif kind == "s":
            start = draw(st.sampled_from([0, size // 2, min(1, size - 1)]))
            view = view.slice(
                axis, range(start, draw(st.sampled_from([size, max(size // 2, start + 1)])), draw(st.integers(1, 3)))
            )
        elif kind == "r":
            view = view.reverse(axis)
        elif kind == "b":
            view = view.reshape((*view.shape[:axis], 1, *view.shape[axis:]))
            view = view.broadcast((*view.shape[:axis], draw(st.sampled_from([2, 6])), *view.shape[axis + 1 :]))
        elif kind == "c":
            view = concatenate([view, view.reverse(0)], axis)
        elif kind == "p":
            view = view.pad([(size * (each == axis), 0) for each in range(len(view.shape))], -1)
        else:
            view = view.reshape((view.size // size, size))
    return view


@settings(max_examples=examples(600))
@given(view=views(), parts=st.integers(2, 3))
def test_a_part_of_a_view_shows_that_part_of_its_elements(view, parts):
    def part(values, stride, number):
        return values.reshape(-1, parts, stride)[:, number].reshape(-1) if stride else values.reshape(-1)

    whole = read_view(view, lambda variable: np.arange(variable.size))
    for stride in (each for each in range(1, view.size) if view.size % (each * parts) == 0):
        held = {}

        def held_part(variable, own, held=held):
            size = variable.size // (parts if own else 1)
            held[new := Variable(own + 1, "part", (size,), variable.dtype, variable.dtype)] = variable.size, own
            return View.of(new)

        if source_strides(view, stride, parts) is not None:
            own, last = part_of(view, stride, parts, held_part), parts - 1
            found = read_view(own, lambda v, held=held, last=last: part(np.arange(held[v][0]), held[v][1], last))
            np.testing.assert_array_equal(found.reshape(-1), part(whole, stride, last))


def test_a_loop_may_carry_a_share_for_trips_that_are_known_only_at_run_time():
    model = text_model(
        """g (float[4, 8] x, int64 n) => (float[4, 8] y) {
            a = MatMul(x, w)
            y = Loop(n, , a) <body = b (int64 i, bool c, float[4, 8] h) => (bool d, float[4, 8] o) {
                d = Identity(c) o = Tanh(h)
            }>
        }""",
        **weights_for(w=(8, 8)),
    )
    feeds = {"x": weights_for(x=(4, 8))["x"], "n": np.array(3)}
    outputs, _ = run_on_chips(model, feeds, tensor_parallel=2, **SMALL)
    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-6)


def test_a_table_of_integers_is_shared_by_rows():
    table = np.random.default_rng(0).integers(-128, 128, (64, 7), np.int8)
    model = text_model("g (int64[3] ids) => (int8[3, 7] y) { y = Gather(table, ids) }", table=table)
    ids = np.array([63, 0, -5])
    outputs, profile = run_on_chips(model, {"ids": ids}, tensor_parallel=2, **SMALL)
    np.testing.assert_array_equal(outputs["y"], table[ids])
    assert collectives(profile)["AllReduce"] == 1
