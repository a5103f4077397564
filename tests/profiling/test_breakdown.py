"""Cycles by pass and by module, and memory by role, against what follows from the model itself."""

import json
import shlex
from collections import Counter

import numpy as np
import onnx
import pytest
from rich.console import Console

import ipusim
from ipusim.cli import main
from ipusim.profiling import terminal
from ipusim.profiling.chips import chip_loads
from ipusim.profiling.modules import merged, path_of
from support import decoders
from support.pages import layered_model

WEIGHT_BYTES = 4 * (8 * 16 * 16 + 4 * 16)


def training(optimizer=None, **options):
    optimizer = optimizer or ipusim.Adam(1e-3)
    keywords = {"tiles": 4, "dims": {"batch": 64}, "loss": "mse"} | options
    return ipusim.TrainingSession(layered_model(), optimizer=optimizer, **keywords).estimate()


@pytest.mark.parametrize(
    ("name", "path", "merged_path"),
    [
        ("/encoder/layer.0/attn/MatMul_1", "encoder layer.0 attn MatMul_1", "encoder layer.* attn MatMul_1"),
        ("encoder.layers.10.linear1", "encoder layers.10 linear1", "encoder layers.* linear1"),
        ("/encoder/layers/3/1/Gemm", "encoder layers/3/1 Gemm", "encoder layers/*/* Gemm"),
        ("bert/layer_2/dense.3x3", "bert layer_2 dense 3x3", "bert layer_* dense 3x3"),
        ("features.7", "features.7", "features.*"),
        ("Conv_12", "Conv_12", "Conv_12"),
        ("/", "/", "/"),
    ],
)
def test_names_of_either_style_give_their_modules(name, path, merged_path):
    assert path_of(name) == tuple(path.split())
    assert merged(path_of(name)) == tuple(merged_path.split())


def test_a_name_of_any_length_gives_a_shallow_tree():
    assert len(path_of("a." * 10_000)) < 20


def test_passes_do_not_go_by_names():
    model = layered_model()
    model.graph.node[0].name = "first.grad"
    summary = ipusim.estimate(model, tiles=4, dims={"batch": 4}).summary()
    assert (summary["program"], summary["cycles_by_pass"]) == ("inference", {"forward": summary["cycles"]["total"]})


def test_a_training_step_divides_into_the_passes_that_it_adds():
    plain, again = (training(fuse=False, recompute=recompute).summary() for recompute in (False, True))
    inference = ipusim.estimate(layered_model(), tiles=4, dims={"batch": 64}, fuse=False).summary()
    assert plain["program"] == "training"
    assert list(plain["cycles_by_pass"]) == ["forward", "backward", "optimizer"]
    assert sum(plain["cycles_by_pass"].values()) == plain["cycles"]["total"]
    assert again["cycles_by_pass"].pop("recompute") == again["cycles"]["total"] - plain["cycles"]["total"] > 0
    assert again["cycles_by_pass"] == plain["cycles_by_pass"]
    forward = {op["name"] for op in plain["ops"] if op["pass"] == "forward"}
    assert forward == {op["name"] for op in inference["ops"]} | {"loss"}
    assert {op["pass"] for op in plain["ops"] if op["type"] == "Adam"} == {"optimizer"}
    assert {op["pass"] for op in plain["ops"] if "Grad" in op["type"]} == {"backward"}


def test_the_update_of_a_weight_belongs_to_the_module_that_reads_it():
    summary = training().summary()
    (update,) = (op for op in summary["ops"] if op["name"] == "down2.update")
    assert update["node"] == "/blocks.2/down/MatMul"
    (module,) = (each for each in summary["modules"] if each["name"] == "blocks.2/down")
    inside = [op["cycles"] for op in summary["ops"] if op["node"].startswith("/blocks.2/down/")]
    assert (module["operators"], module["cycles"]) == (len(inside), sum(inside))


def test_gradients_alone_have_no_optimiser_also_with_replicas():
    summary = ipusim.estimate(layered_model(), tiles=4, dims={"batch": 4}, gradients=["up0"], replicas=2).summary()
    assert summary["program"] == "gradients"
    assert [op["pass"] for op in summary["ops"] if op["type"] == "AllReduce"] == ["backward"]


@pytest.mark.parametrize(
    ("optimizer", "options", "weights", "state"),
    [
        (ipusim.SGD(0.1), {}, 1, 0),
        (ipusim.Adam(0.1), {}, 1, 2),
        (ipusim.Adam(0.1), {"precision": "float16"}, 0.5, 3),
        (ipusim.Adam(0.1), {"accumulate": 2}, 1, 2),
        (ipusim.Adam(0.1), {"replicas": 2, "shard_optimizer": True}, 2, 2),
    ],
)
def test_an_optimisers_state_is_not_called_weights(optimizer, options, weights, state):
    profile = training(optimizer, **options)
    held = Counter({each.role: profile.chip.copies * each.resident_bytes.sum() for each in profile.memory.roles})
    # To take its share of each of the 12 weights, each of two replicas holds its own number as a constant.
    assert held["weights"] == weights * WEIGHT_BYTES + 12 * 2 * 4 * ("shard_optimizer" in options)
    few_scalars = 64
    assert held["optimizer"] == pytest.approx(state * WEIGHT_BYTES, abs=few_scalars)
    assert held["gradients"] == WEIGHT_BYTES * ("accumulate" in options)


def test_what_is_offloaded_keeps_its_role():
    roles = training(offload=["optimizer", "weights"]).summary()["memory_by_role"]
    assert roles["optimizer"]["offchip_bytes"] == 2 * WEIGHT_BYTES
    assert roles["weights"]["offchip_bytes"] == 4 * 8 * 16 * 16  # The biases are too small to move.


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 4, "recompute": True}, {"tensor_parallel": 2}])
def test_the_roles_add_up_to_what_is_live_and_buffers_are_what_is_received(options):
    profile = training(**options)
    memory, tiles = profile.memory, profile.chip.tiles
    chip, tile = divmod(memory.fullest_tile, tiles)
    roles = {each.role: each for each in memory.roles}
    assert set(roles) == {"weights", "optimizer", "activations", "gradients", "buffers", "code"}
    most = [0] * profile.chip.shown_ipus
    for number, step in enumerate(profile.steps):
        live = dict(zip(step.chips, step.live_bytes.reshape(-1, tiles), strict=True))
        most = [max(before, live[own].sum() if own in live else 0) for own, before in enumerate(most)]
        expected = live[chip][tile] + memory.code_bytes[memory.fullest_tile] if chip in live else 0
        assert sum(each.step_bytes[number] for each in memory.roles) == expected
        assert roles["buffers"].step_bytes[number] in (0, step.received_bytes[tile])
    in_all = np.sum([each.chip_bytes for each in memory.roles], axis=0)
    np.testing.assert_array_equal(in_all, most + memory.code_bytes.reshape(-1, tiles).sum(axis=1))
    at_peak = {role: sizes["fullest_tile_bytes"] for role, sizes in profile.summary()["memory_by_role"].items()}
    assert at_peak == {role: each.step_bytes[memory.fullest_step] for role, each in roles.items()}


def test_a_chips_first_and_last_node_can_be_pinned_and_copies_go_with_their_pass():
    profile = training(ipus=2, micro_batches=4)
    first, second = ([profile.operators[row].node for row in load.ends] for load in chip_loads(profile))
    assert {*first, second[0]} <= {node.name for node in layered_model().graph.node}
    moved = training(ipus=2, micro_batches=4, pins={first[-1]: 1})
    assert moved.operators[chip_loads(moved)[0].ends[-1]].node != first[-1]
    copies = {(op.name, op.pass_name) for op in profile.operators if op.type == "LinkCopy"}
    assert {("chip 0 to 1", "forward"), ("chip 1 to 0", "backward")} <= copies
    summary = profile.summary()
    work = sum(step.trips * step.trip_cycles.total for step in profile.steps)
    assert sum(op["own_cycles"] for op in summary["ops"]) == work > summary["cycles"]["total"]


@pytest.mark.parametrize(
    "model", ["example:mlp", "layers", pytest.param("example:resnet50", marks=pytest.mark.thorough)]
)
def test_the_recorded_plans_force_the_same_schedule(model, tmp_path, capsys):
    if model == "layers":
        onnx.save(layered_model(), model := str(tmp_path / "model.onnx"))
    command = ["estimate", model, "--dim", "batch=8", "--json", "--profile", str(tmp_path / "p")]
    assert main(command) == 0
    chosen, profile = json.loads(capsys.readouterr().out), ipusim.load_profile(tmp_path / "p")
    plans = dict(step.plan for step in profile.steps if step.plan)
    assert set(plans) == {op.name for op in profile.operators if op.type in ("MatMul", "Gemm", "Conv")}
    assert main([*command, *(word for plan in plans.items() for word in ("--split", "=".join(plan)))]) == 0
    assert json.loads(capsys.readouterr().out)["ops"] == chosen["ops"]


def test_a_decoder_has_its_cache_its_request_and_the_users_own_target():
    estimate = decoders.session("llama", context=32, chunk_tokens=4, tiles=8).estimate(10)
    prefill, decode = estimate.prefill.summary(), estimate.decode.summary()
    assert (prefill["program"], decode["program"]) == ("prefill", "decode")
    assert decode["memory_by_role"]["cache"]["chip_bytes"] >= estimate.cache_bytes > 0
    (cache,) = (each for each in estimate.decode.memory.roles if each.role == "cache")
    assert cache.resident_bytes.sum() == estimate.cache_bytes
    cycles = {"prefill": 3 * prefill["cycles"]["total"], "decode": 22 * decode["cycles"]["total"]}
    assert prefill["request"]["cycles"] == decode["request"]["cycles"] == cycles
    assert [change["key"] for change in decode["target_changes"]] == ["tiles"]


def test_what_a_flag_or_a_file_changed_in_the_target_is_recorded(tmp_path, capsys):
    (tmp_path / "mine.toml").write_text('base = "bow"\n[exchange]\nsync_cycles = 7\n')
    command = f"estimate example:mlp --target {shlex.quote(str(tmp_path / 'mine.toml'))} --set link.topology=line"
    assert main([*shlex.split(command), "--profile", str(tmp_path / "p")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Changed: bow with exchange.sync_cycles = 7 (not 150); link.topology = line (not ladder)" in printed
    summary = ipusim.load_profile(tmp_path / "p").summary()
    assert summary["target_base"] == "bow"
    assert summary["target_changes"][0] == {"key": "exchange.sync_cycles", "base_value": 150, "value": 7}
    assert ipusim.estimate("example:mlp", target="c600").summary()["target_changes"] == []


def test_the_terminal_shows_the_passes_modules_and_roles_of_the_json(capsys):
    profile = training()
    Console().print(terminal.summary(profile))
    lines, summary = [line.split() for line in capsys.readouterr().out.splitlines()], profile.summary()
    assert ["Program:", "a", "training", "step"] in lines
    starts = [words[:2] for words in lines]
    assert ["optimiser", f"{summary['cycles_by_pass']['optimizer']:,}"] in starts
    blocks = sum(each["cycles"] for each in summary["modules"] if "/" not in each["name"])
    assert ["blocks.*", f"{blocks:,}"] in starts
    assert ["optimiser", "state"] in starts
