"""A model that does not fit is told why, and is offered only what fits."""

import re

import numpy as np
import onnx
import pytest

import ipusim
from support.nodes import Constant, one_node


def layer(inner, columns):
    model, _ = one_node("MatMul", np.ones((1, inner), np.float32), Constant(np.ones((inner, columns), np.float32)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return model


@pytest.mark.parametrize(
    ("model", "batch", "offered"),
    [
        (layer(64, 64), 30_000, [{"precision"}, {"dims"}]),
        (layer(64, 64), 10**7, [{"dims"}]),
        (layer(2000, 2000), 1, [{"precision"}, {"ipus"}]),
        (layer(2000, 2000), 5000, [{"precision", "dims"}]),
        (layer(4000, 4000), 8, [{"ipus"}]),
    ],
)
def test_each_remedy_fits_as_it_says(model, batch, offered):
    options = {"tiles": 16, "dims": {"n": batch}}
    session = ipusim.Session(model, **options)
    remedies = session.remedies()

    assert not session.estimate().memory.fits
    assert [set(remedy.options) for remedy in remedies] == offered
    for remedy in remedies:
        profile = ipusim.estimate(model, **options | remedy.options)
        assert profile.memory.fits
        assert (profile.memory.max_tile_bytes, profile.cycles.total) == (remedy.max_tile_bytes, remedy.cycles)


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
    (remedy,) = ipusim.Session(model, tiles=2, dims=dims).remedies()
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
