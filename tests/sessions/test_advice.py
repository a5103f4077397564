"""A model that does not fit is told why. Whatever is suggested was estimated, and fits."""

import re

import numpy as np
import onnx
import pytest

import ipusim
from support.chips import residual_network
from support.nodes import Constant, one_node


def layer(inner, columns):
    model, _ = one_node("MatMul", np.ones((1, inner), np.float32), Constant(np.ones((inner, columns), np.float32)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return model


def assert_as_promised(suggestion, profile, before):
    figures = profile.summary()
    assert profile.memory.fits
    assert (suggestion.max_tile_bytes, suggestion.cycles) == (profile.memory.max_tile_bytes, profile.cycles.total)
    assert (suggestion.latency_cycles, suggestion.total_ipus) == (profile.latency_cycles, profile.chip.ipus)
    assert suggestion.speedup == pytest.approx(figures["samples_per_second"] / before.summary()["samples_per_second"])


@pytest.mark.parametrize(
    ("model", "options", "offered"),
    [
        (layer(64, 64), {"dims": {"n": 30_000}}, ["precision", "dims", "micro_batches", "replicas"]),
        (layer(64, 64), {"dims": {"n": 10**7}}, ["dims", "micro_batches"]),
        (layer(2000, 2000), {"dims": {"n": 1}}, ["precision", "ipus", "offload", "tensor_parallel"]),
        (layer(2000, 2000), {"dims": {"n": 5000}}, ["dims precision"]),
        (layer(4000, 4000), {"dims": {"n": 8}}, ["ipus"]),
        (layer(2000, 2000), {"dims": {"n": 5000}, "ipus": "auto"}, ["dims ipus"]),
        (layer(64, 64), {"dims": {"n": 4}}, ["dims", "precision"]),
        (layer(64, 64), {"dims": {"n": 4}, "offload": "weights"}, ["offload"]),
    ],
)
def test_each_suggestion_gives_the_promised_figures(model, options, offered):
    options = {"tiles": 16, **options}
    before = ipusim.estimate(model, advice=True, **options)
    assert {" ".join(sorted(each.options)) for each in before.suggestions} >= set(offered)
    assert ipusim.Session(model, **options).remedies() == (() if before.memory.fits else before.suggestions)
    for each in before.suggestions:
        assert_as_promised(each, ipusim.estimate(model, **options | each.options), before)
        assert each.changes_results == ("precision" in each.options)
        assert each.speedup > 1 or not before.memory.fits


def test_recomputation_is_offered_where_it_is_needed_and_advised_against_where_it_is_not():
    def session(batch, **options):
        return ipusim.TrainingSession(
            residual_network(12, 64), ipusim.SGD(), loss="mse", tiles=4, **{"dims": {"batch": batch}, **options}
        )

    for batch, given, flags in ((8, {"recompute": True}, "without --recompute"), (450, {}, "--recompute")):
        suggestions = (first := session(batch, **given)).advice()
        assert flags in [each.flags for each in suggestions]
        for each in suggestions:
            assert_as_promised(each, session(batch, **given | each.options).estimate(), first.estimate())


def test_there_is_no_search_unless_it_is_asked_for_and_a_profiles_file_keeps_its_results(tmp_path):
    options = {"tiles": 16, "dims": {"n": 30_000}}
    assert ipusim.estimate(layer(64, 64), **options).suggestions is None
    profile = ipusim.estimate(layer(64, 64), advice=True, **options)
    ipusim.save_profile(profile, tmp_path / "saved")
    assert ipusim.load_profile(tmp_path / "saved").summary()["suggestions"] == profile.summary()["suggestions"] != []


def test_the_error_names_the_tile_the_step_the_bytes_the_tensors_and_the_remedy():
    with pytest.raises(ipusim.DoesNotFitError) as caught:
        ipusim.Session(layer(2000, 2000), tiles=16).run({"x0": np.ones((1, 2000), np.float32)})
    for part in ("tile 0 needs 1,0", "in step 0 (MatMul node)", "has 638,976", "x1 1,0", "--precision float16"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("x", "z", "dims", "flags"),
    [
        ("?, 64", "?, 64", {"x:0": 8000, "z:0": 8000}, r"--dim x:0=(\d+) --dim z:0=\1 "),
        ("time, batch, 64", "64", {"time": 4, "batch": 4000}, r"--dim batch=\d+ "),
        ("n, length, 64", "64", {"n": 1, "length": 16000}, r"--dim length=\d+ "),
        ('"batch size", 64', "64", {"batch size": 16000}, r"--dim 'batch size=\d+' "),
    ],
)
def test_the_batch_is_found_under_any_name(x, z, dims, flags):
    text = f'<ir_version: 9, opset_import: ["": 18]> g (float[{x}] x, float[{z}] z) => (float[] y) {{ y = Add(x, z) }}'
    model = onnx.parser.parse_model(text)
    (remedy,) = (each for each in ipusim.Session(model, tiles=2, dims=dims).remedies() if "dims" in each.options)
    assert re.match(flags, str(remedy))
    assert ipusim.estimate(model, tiles=2, dims=dims | remedy.options["dims"]).memory.fits


def test_a_function_that_builds_a_tile_graph_is_offered_remedies():
    def build(graph):
        graph.output("y", ipusim.ops.atan(graph.input("x", (400, 500))))

    assert [remedy.options for remedy in ipusim.Session(build, tiles=2).remedies()] == [{"precision": "float16"}]


def test_a_lower_memory_proportion_is_offered_where_later_tensors_crowd_a_product():
    def build(graph):
        graph.output("y", ipusim.ops.matmul(graph.input("x", (1000, 500)), graph.input("w", (500, 500))))
        graph.output("z", ipusim.ops.reduce(graph.constant(np.ones((4000, 200), np.float32)), "sum", 0))

    offered = [remedy.options for remedy in ipusim.Session(build, tiles=16).remedies()]
    assert {"memory_proportion": 0.1} in offered
    assert ipusim.estimate(build, tiles=16, memory_proportion=0.1).memory.fits
