"""Products that are sliced over time because memory is short."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from support.running import run_by_the_rules

CASES = {
    "matmul": (ops.matmul, (37, 24), (24, 50)),
    "batched matmul": (ops.matmul, (7, 9, 8), (7, 8, 5)),
    "conv": (lambda x, w: ops.conv(x, w, padding=1, strides=2), (5, 6, 9, 9), (10, 6, 3, 3)),
    "depthwise": (lambda x, w: ops.conv(x, w, groups=12), (1, 12, 7, 7), (12, 1, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_slices_give_the_same_values_and_gradients(name):
    function, *shapes = CASES[name]

    # A tile can hold each group whole with no temporary memory, so only a split makes slices of those.
    tight_options = {"splits": {"*": {"groups_slices": 2}}} if name == "batched matmul" else {"memory_proportion": 0}

    def run(**options):
        graph = ipusim.Graph(tiles=4, **options)
        x, w = (graph.input(name, shape, "float64") for name, shape in zip("xw", shapes, strict=True))
        y = ops.atan(function(x, w))
        for number, tensor in enumerate([y, *ops.gradients(y, [x, w])]):
            graph.output(str(number), tensor)
        random = np.random.default_rng(0)
        return run_by_the_rules(graph, {"x": random.standard_normal(x.shape), "w": random.standard_normal(w.shape)})

    (whole, roomy), (sliced, tight) = run(), run(**tight_options)

    for name, value in whole.items():
        np.testing.assert_allclose(sliced[name], value, atol=1e-12)
    assert len(tight.steps) > len(roomy.steps)


@pytest.mark.parametrize("shapes", [[(2048, 1024), (1024, 2048)], [(16, 64, 56, 56), (128, 64, 3, 3)]])
def test_a_lower_memory_proportion_trades_cycles_for_memory(shapes):
    def estimate(memory_proportion):
        graph = ipusim.Graph(memory_proportion=memory_proportion)
        x, w = (graph.input(name, shape) for name, shape in zip("xw", shapes, strict=True))
        graph.output("y", ops.matmul(x, w) if x.ndim == 2 else ops.conv(x, w))
        return ipusim.estimate(graph)

    roomy, tight = estimate(0.6), estimate(0.05)
    assert tight.memory.max_tile_bytes < 0.8 * roomy.memory.max_tile_bytes
    assert tight.cycles.total > roomy.cycles.total


@pytest.mark.parametrize("rows", [1500, 1600, 1800])
def test_later_slices_use_the_layout_that_the_first_one_chose(rows):
    graph = ipusim.Graph(tiles=16, memory_proportion=0.1)
    graph.output("y", ops.matmul(graph.input("x", (rows, 500)), graph.input("w", (500, 500))))
    assert max(step.received_bytes.max() for step in ipusim.estimate(graph).steps) < 0.1 * 638_976


def test_a_product_that_fits_only_in_slices_is_sliced_and_its_weights_stay_balanced():
    graph = ipusim.Graph("gc2")
    weights = graph.lazy_constant((512, 20_000), "float16", None)
    graph.output("y", ops.matmul(graph.input("x", (1000, 512), "float16"), weights))
    profile = ipusim.estimate(graph)
    assert sum(step.name == "matmul" for step in profile.steps) > 1
    assert profile.memory.fits
    assert profile.memory.resident_bytes.max() < 1.5 * profile.memory.resident_bytes.mean()
