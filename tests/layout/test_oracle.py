"""Views, mappings and exchanges against a brute-force oracle: an owner for each element, moved by NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.kernels import copies
from ipusim.layout import regions
from ipusim.runtime import launches
from support.effort import examples
from support.running import run_by_the_rules
from support.views import World, traffic

randoms = st.randoms(use_true_random=True)


@pytest.fixture(autouse=True, params=["small tables", "large tables"], scope="module")
def _paths(request):
    """Small cases must also go through the code that large tables take."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "large tables":
            patch.setattr(regions, "_FEW_PAIRS", 0)
            patch.setattr(copies, "_MAX_BLOCKS", 1)
            patch.setattr(launches, "_MAX_SLABS", 1)
        yield


def new_world(random):
    return World(ipusim.Graph(tiles=random.choice([1, 2, 3, 4, 7])), random)


@settings(max_examples=examples(300))
@given(randoms)
def test_a_view_lies_where_numpy_says(random):
    world = new_world(random)
    twin = world.view(random.randint(0, 6))
    np.testing.assert_array_equal(twin.tensor.tile_mapping(), world.owners_of(twin.ids))


@settings(max_examples=examples(120))
@given(randoms)
def test_reading_a_view_moves_exactly_the_elements_that_tiles_lack(random):
    world = new_world(random)
    graph, twin = world.graph, world.view(random.randint(0, 6))
    out = graph.variable(twin.ids.shape, "int32")
    needing = world.map(out)
    graph.add(ipusim.Copy(twin.tensor, out))
    graph.output("copied", out)
    graph.output("viewed", twin.tensor)

    outputs, profile = run_by_the_rules(graph, world.feeds)

    np.testing.assert_array_equal(outputs["copied"], twin.ids)
    np.testing.assert_array_equal(outputs["viewed"], twin.ids)
    received, sent = traffic(world, twin.ids, needing)
    assert len(profile.steps) == bool(twin.ids.size)
    for step in profile.steps:
        np.testing.assert_array_equal(step.received_bytes, 4 * received)
        np.testing.assert_array_equal(step.sent_bytes, 4 * sent)


@settings(max_examples=examples(60))
@given(randoms)
def test_writing_through_a_view_changes_exactly_its_elements(random):
    world = new_world(random)
    graph, twin = world.graph, world.view(random.randint(0, 5), writable=True)
    flipped = (slice(None, None, -1),) * twin.ids.ndim
    ops.map(lambda x: -1 - x, twin.tensor[flipped], out=twin.tensor)
    for name, tensor in zip(world.feeds, world.inputs, strict=True):
        graph.output(name, tensor)

    outputs, _ = run_by_the_rules(graph, world.feeds)

    expected = np.arange(len(world.owners))
    expected[twin.ids] = -1 - twin.ids[flipped]
    np.testing.assert_array_equal(np.concatenate([value.ravel() for value in outputs.values()]), expected)


@settings(max_examples=examples(100))
@given(randoms)
def test_reductions_of_any_view_and_mapping_are_exact(random):
    world = new_world(random)
    twin = world.view(random.randint(0, 4))
    axes = tuple(axis for axis in range(twin.ids.ndim) if random.random() < 0.6)
    world.graph.output("sum", ops.reduce(twin.tensor, "sum", axes))
    world.graph.output("max", ops.reduce(twin.tensor, "max", axes, keepdims=True))

    outputs, _ = run_by_the_rules(world.graph, world.feeds)

    np.testing.assert_array_equal(outputs["sum"], twin.ids.sum(axes), strict=False)
    np.testing.assert_array_equal(outputs["max"], twin.ids.max(axes, keepdims=True, initial=-(2**31)))
