"""Off-chip memory and I/O tiles."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.cli import main
from support.chips import check_rules, feeds_for, residual_network, run_on_chips, text_model
from support.models import onnxruntime_outputs
from support.running import assert_same_bits
from support.systems import weights_for

SMALL = {"tiles": 4, "spread": True}


def weight_bytes(model):
    return sum(4 * np.prod(weight.dims) for weight in model.graph.initializer)


def test_offloaded_weights_are_streamed_once_and_take_no_tile_memory():
    model, feeds = residual_network(), feeds_for(2)
    # Another plan may round differently, and where a weight lies bears on its plan.
    options = {"splits": {"*": {"rows": 2, "inner": 1, "columns": 2}}, **SMALL}
    outputs, profile = run_on_chips(model, feeds, offload=["weights"], **options)
    assert_same_bits(outputs, ipusim.Session(model, **options).run(feeds))
    summary = profile.summary()
    assert summary["offchip_bytes"] == summary["memory"]["offchip_bytes"] == weight_bytes(model)
    assert summary["chips"][0]["resident_bytes"] == 0
    assert sum(summary["cycles"][phase] for phase in ("compute", "exchange", "sync")) == summary["cycles"]["total"]
    assert summary["cycles"]["exchange"] / 1.33e9 > 7 * 8.81e-6 + weight_bytes(model) / 5.9e9


def test_a_transfer_costs_what_the_target_says():
    values = {"offchip.bytes_per_second": 1e8, "offchip.latency_seconds": 3e-6, "clock_hz": 1e9}
    model = text_model("g (float[1, 50] x) => (float[1, 20] y) { y = MatMul(x, w) }", **weights_for(w=(50, 20)))
    (step,) = (
        step
        for step in ipusim.estimate(model, target=ipusim.load_target(overrides=values), offload="weights").steps
        if step.offchip_bytes
    )
    assert (step.offchip_bytes, step.cycles) == (4000, (0, pytest.approx(40_000 + 3000, abs=1), 150))


def test_a_weight_larger_than_the_chip_is_streamed_in_pieces():
    model = text_model("g (float[2, 200] x) => (float[2, 600] y) { y = MatMul(x, w) }", **weights_for(w=(200, 600)))
    target, feeds = (
        ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 50_000}),
        {"x": np.ones((2, 200), np.float32)},
    )
    assert not ipusim.estimate(model, target=target).memory.fits
    with ipusim.Session(model, target=target, offload="weights") as session:
        np.testing.assert_allclose(session.run(feeds)["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-4)
        assert session.profile.summary()["offchip_bytes"] == weight_bytes(model)


def test_a_lookup_moves_only_its_rows():
    model = text_model("g (int64[3] i) => (float[3, 8] y) { y = Gather(table, i) }", **weights_for(table=(500, 8)))
    feeds = {"i": np.array([499, 0, -7])}
    outputs, profile = run_on_chips(model, feeds, offload="weights", tiles=16, spread=True)
    np.testing.assert_array_equal(outputs["y"], onnxruntime_outputs(model, feeds)["y"])
    assert profile.summary()["offchip_bytes"] == 3 * 8 * 4


def test_a_recurrent_layer_loads_its_weights_once():
    model = text_model(
        "g (float[9, 2, 6] x) => (float[] h) { , h = GRU<hidden_size = 6>(x, w, r) }",
        **weights_for(w=(1, 18, 6), r=(1, 18, 6)),
    )
    model.graph.node[0].name, feeds = "gru", {"x": np.ones((9, 2, 6), np.float32)}
    outputs, profile = run_on_chips(model, feeds, offload="weights", **SMALL)
    np.testing.assert_allclose(outputs["h"], onnxruntime_outputs(model, feeds)["h"], atol=1e-5)
    assert profile.summary()["offchip_bytes"] == sum(profile.memory.offchip_bytes) >= weight_bytes(model)


@pytest.mark.parametrize("io_tiles", [0, 1])
def test_a_remote_buffer_moves_what_is_touched_and_outlives_a_run(io_tiles):
    graph, expected = ipusim.Graph(io_tiles=io_tiles, **SMALL), np.arange(60, dtype=np.float32).reshape(10, 6)
    buffer, at = graph.remote_buffer((10, 6), name="buffer", initial=expected), graph.input("at", 1, "int32")
    ops.scatter_into(buffer, at, ops.map(lambda row: -row, ops.gather(buffer, at)))
    graph.add(ipusim.Copy(buffer[0], buffer[9]))
    ops.map(lambda x: x + 1, buffer[1], out=buffer[1])
    graph.output("sums", ops.reduce(buffer, "sum", 1))
    with ipusim.Session(graph) as session:
        for run, row in enumerate((0, 4)):
            outputs = session.run(feeds := {"at": np.array([row], np.int32)})
            expected[row] *= -1
            expected[9], expected[1] = expected[0], expected[1] + 1
            np.testing.assert_array_equal(outputs["sums"], expected.sum(axis=1))
            if not run:
                check_rules(session, feeds, outputs)
    summary = session.profile.summary()
    assert (summary["offchip_bytes"], summary["memory"]["offchip_bytes"]) == ((6 + 10) * 24, 240)


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_buffer_that_a_branch_in_a_loop_may_overwrite_is_otherwise_kept(is_taken):
    graph = ipusim.Graph(**SMALL)
    buffer, flag = graph.remote_buffer(8, initial=3), graph.input("flag", (), bool)
    with graph.scope("one node"):
        graph.add(ipusim.Repeat(2, ipusim.If(flag, ipusim.Copy(graph.full(8, 5), buffer))))
    graph.output("y", buffer)
    assert ipusim.Session(graph).run({"flag": np.array(is_taken)})["y"].tolist() == [5 if is_taken else 3] * 8


def layers(count=6, width=64):
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(count))
    signature = f"g (float[batch, {width}] x0) => (float[batch, {width}] x{count})"
    return text_model(f"{signature} {{ {body} }}", **weights_for(**{f"w{n}": (width, width) for n in range(count)}))


def test_io_tiles_fetch_weights_while_the_others_compute():
    options = {
        "dims": {"batch": 512},
        "offload": "weights",
        "target": ipusim.load_target(overrides={"offchip.bytes_per_second": 4e9}),
    }
    in_turn, at_once = (ipusim.estimate(layers(), tiles=8 + count, io_tiles=count, **options) for count in (0, 4))
    loads = [step.trip_cycles.total for step in in_turn.steps if step.offchip_bytes]
    # Only the first is still waited for, and each takes a little to hand over.
    assert sum(loads[1:]) * 0.85 < in_turn.cycles.total - at_once.cycles.total < sum(loads[1:])
    assert all(not step.compute_cycles[8:].any() for step in at_once.steps)
    assert at_once.memory.peak_bytes[8:].min() > 64 * 64 * 4 / 4
    assert at_once.summary()["offchip_bytes"] == in_turn.summary()["offchip_bytes"]


def test_io_tiles_fetch_only_what_they_can_hold():
    target = ipusim.load_target(tiles=9, overrides={"tile_memory_bytes": 12_000})
    model, feeds = layers(3), {"x0": np.ones((2, 64), np.float32)}
    outputs, profile = run_on_chips(model, feeds, target=target, io_tiles=1, offload="weights")
    np.testing.assert_allclose(outputs["x3"], onnxruntime_outputs(model, feeds)["x3"], atol=1e-5)
    ahead = sum(step.offchip_bytes for step in profile.steps if step.is_background)
    assert 0 < ahead < 3 * 12_000
    assert profile.memory.fits
    assert profile.summary()["offchip_bytes"] == weight_bytes(model)


@pytest.mark.parametrize("host_rate", [1e7, 1e10])
def test_io_tiles_hide_the_quicker_of_host_and_chip(host_rate):
    options = {"dims": {"batch": 512}, "target": ipusim.load_target(overrides={"host.bytes_per_second": host_rate})}
    plain, hidden = (ipusim.estimate(layers(), tiles=8 + count, io_tiles=count, **options) for count in (0, 8))
    assert (plain.cycles, plain.host_cycles) == (hidden.cycles, hidden.host_cycles)
    assert plain.cycles_with_host == plain.cycles.total + plain.host_cycles
    handing_cycles = 2 * 512 * 64 * 4 // (8 * 4)
    assert hidden.cycles_with_host == max(plain.cycles.total + handing_cycles, plain.host_cycles)
    assert hidden.summary()["samples_per_second_with_host"] == pytest.approx(512 * 1.33e9 / hidden.cycles_with_host)


@pytest.mark.thorough
def test_llama_fits_four_chips_with_its_weights_off_them():
    profile = ipusim.estimate("example:llama_7b", ipus=4, offload="weights")
    assert profile.memory.fits
    for chip, busy_cycles in enumerate(profile.busy_cycles()):
        moved_bytes = sum(step.offchip_bytes * step.trips for step in profile.steps if step.chips == (chip,))
        assert busy_cycles / 1.33e9 >= moved_bytes / 5.9e9 > 0.4


def test_chips_are_added_until_their_offchip_memory_holds_the_weights():
    target = ipusim.load_target(tiles=4, overrides={"offchip.bytes": 40_000})
    profile = ipusim.estimate(layers(), dims={"batch": 1}, target=target, offload="weights", ipus="auto")
    assert profile.memory.offchip_bytes == (32_768,) * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "c600", "offload": "weights"}, "c600 has no off-chip memory to offload the weights to"),
        (
            {"target": ipusim.load_target(overrides={"offchip.bytes": 1000}), "offload": "weights"},
            "chip 0 would keep 98,304 bytes in off-chip memory, but has 1,000",
        ),
        ({"offload": ["activations"]}, "offload must be weights, optimizer or cache"),
        ({"offload": ["optimizer"]}, "is for training"),
        ({"tiles": 8, "io_tiles": 8}, "io_tiles must leave a tile to compute"),
    ],
)
def test_what_cannot_be_done_is_named(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(layers(), dims={"batch": 1}, **options)


def test_a_chip_without_offchip_memory_has_no_remote_buffers():
    with pytest.raises(ipusim.Error, match="gc2 has no off-chip memory for a remote buffer"):
        ipusim.Graph("gc2").remote_buffer(4)


def test_offloading_is_a_flag_and_can_be_swept(capsys):
    words = "estimate example:mlp --tiles 8 --offload weights --offload cache --io-tiles 2 --tensor-parallel 2"
    assert main(words.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("Off the chip holds", "Busiest wire: from IPU 0 to IPU 1", "The run waits for off-chip memory"):
        assert words in printed
    rows = ipusim.sweep("example:mlp", {"offload": ["none", "cache+weights", ["weights"], []]}, tiles=8)
    assert [row["offload"] for row in rows] == ["none", "cache+weights", "weights", "none"]
    assert [row["offchip_bytes"] > 0 for row in rows] == [False, True, True, False]


def test_slices_that_overlap_are_all_that_moves():
    graph, values = ipusim.Graph(tiles=4), np.arange(4000, dtype=np.float32).reshape(1000, 4)
    history = graph.remote_buffer(values.shape, initial=values)
    graph.output("y", ops.add(history[0:2], history[1:3]))
    with ipusim.Session(graph) as session:
        np.testing.assert_array_equal(session.run({})["y"], values[0:2] + values[1:3])
        assert session.profile.summary()["offchip_bytes"] == 2 * values[0:2].nbytes


def test_placement_keeps_a_cache_with_its_lookup():
    model = text_model(
        """g (float[1, 64] x, float[4096, 64] old, int64[1, 1] p) => (float[1, 64] y, float[4096, 64] new) {
            a = MatMul(x, w) new = ScatterND(old, p, a) q = Reshape(p, one) y = Gather(new, q)
        }""",
        one=np.array([1]),
        **weights_for(w=(64, 64)),
    )
    summary = ipusim.Session(model, tiles=16, ipus=2, state={"new": "old"}, offload=["cache"]).estimate().summary()
    assert (summary["link_bytes"], summary["offchip_bytes"]) == (256, 512)


def test_waiting_for_io_tiles_is_no_bubble():
    profile = ipusim.estimate(residual_network(6, 256), tiles=16, dims={"batch": 8}, offload=["weights"], io_tiles=4)
    assert any(step.is_background and step.cycles.total for step in profile.steps)
    assert profile.summary()["bubble_share"] == 0
