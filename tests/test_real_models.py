"""Whole models on all 1,472 tiles, against onnxruntime."""

import numpy as np
import pytest

import ipusim
from ipusim.examples import load_example
from support.models import LIGHT, minilm, minilm_inputs, onnxruntime_outputs, with_random_weights
from support.running import assert_same_bits, graph_of, run_in_groups


def assert_matches(outputs, expected):
    assert list(outputs) == list(expected)
    for name, value in outputs.items():
        assert (value.shape, value.dtype) == (expected[name].shape, expected[name].dtype)
        assert np.abs(value - expected[name]).max() < 1e-4 * np.abs(expected[name]).max()


def light_networks(*always):
    cases = [pytest.param(name, marks=() if name in always else pytest.mark.thorough) for name in LIGHT]
    return pytest.mark.parametrize("name", cases)


def test_minilm_in_float32_and_float16():
    feeds = minilm_inputs(8, 128)
    outputs = ipusim.Session(minilm()).run(feeds)
    assert_matches(outputs, onnxruntime_outputs(minilm(), feeds))
    (full,), (half,) = outputs.values(), ipusim.Session(minilm(), precision="float16").run(feeds).values()
    assert half.dtype == np.float32
    assert 0 < np.linalg.norm(half - full) < 0.01 * np.linalg.norm(full)


@light_networks("resnet50", "shufflenet", "squeezenet")
def test_a_light_network_with_random_weights(name):
    model = with_random_weights(LIGHT[name])
    session = ipusim.Session(model)
    feeds = session.random_inputs()
    assert_matches(session.run(feeds), onnxruntime_outputs(model, feeds))


@light_networks("squeezenet")
def test_a_light_network_as_it_ships(name):
    session = ipusim.Session(LIGHT[name])
    (output,) = session.run(session.random_inputs()).values()
    assert output.size == 1000
    assert np.isfinite(output).all()
    assert session.profile.summary()["flops"] > 2e8


@pytest.mark.thorough
def test_resnet50_keeps_its_bits_in_three_groups_and_in_place():
    model = load_example("resnet50")
    copying, in_place = (ipusim.Session(model, dims={"batch": 1}, in_place=choice) for choice in (False, True))
    feeds = copying.random_inputs()
    outputs = copying.run(feeds)
    assert_same_bits(in_place.run(feeds), outputs)
    assert_same_bits(run_in_groups(graph_of(model, feeds), feeds, 3)[0], outputs)
    assert in_place.profile.summary() == ipusim.estimate(model, dims={"batch": 1}).summary()


@pytest.mark.thorough
def test_in_placing_lowers_resnet50s_peak_where_activations_make_it():
    """With room to spare, a convolution's buffers make the peak, and no map can change that."""
    options = {"dims": {"batch": 64}, "memory_proportion": 0.1}
    copying, in_place = (ipusim.estimate("example:resnet50", in_place=choice, **options) for choice in (False, True))
    assert in_place.memory.max_tile_bytes < 0.95 * copying.memory.max_tile_bytes
