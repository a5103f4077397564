"""What must hold of any estimate, whatever the constants."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.scheduler.costs.pricing import price
from ipusim.targets import BUILT_IN
from support.effort import examples
from support.running import schedule_of

# FLOPs a cycle on each tile, by input and partials: the published peaks over tiles and clock.
PEAKS = {
    ("float32", "float32"): {"gc2": 16, "others": 32},
    ("float16", "float32"): {"gc2": 64, "others": 64},
    ("float16", "float16"): {"gc2": 64, "others": 128},
}


def random_layer(random):
    """A matmul or a convolution with its gradients, and the peak of its chip."""
    (dtype, partials), name = random.choice(list(PEAKS)), random.choice(BUILT_IN)
    graph = ipusim.Graph(name, tiles=random.choice([1, 5, 64, None]), partials=partials)
    m, k, n = (random.choice([1, 3, 16, 64, 200, 768]) for _ in range(3))
    if random.random() < 0.5:
        x, w = graph.input("x", (8 * m, k), dtype), graph.input("w", (k, n), dtype)
        y = ops.matmul(x, w)
    else:
        taps = random.choice([1, 3])
        x, w = graph.input("x", (2, k, 14, 14), dtype), graph.input("w", (n, k, taps, taps), dtype)
        y = ops.conv(x, w, strides=random.choice([1, 2]), padding=taps // 2)
    for number, tensor in enumerate([y, *ops.gradients(y, [x, w], graph.input("dy", y.shape, dtype))]):
        graph.output(str(number), tensor)
    return graph, PEAKS[dtype, partials]["gc2" if name == "gc2" else "others"]


@settings(max_examples=examples(40))
@given(st.randoms(use_true_random=True))
def test_no_step_beats_the_peaks_and_a_faster_exchange_is_never_slower(random):
    graph, peak = random_layer(random)
    schedule = schedule_of(graph)
    profile = price(schedule)
    for step in profile.steps:
        assert step.flops <= peak * step.compute_cycles.sum()
        assert (step.received_bytes <= 4 * step.exchange_cycles).all()
        assert (step.sent_bytes <= 4 * step.exchange_cycles).all()
        assert step.sent_bytes.sum() <= step.received_bytes.sum()
    for key in ("send_bytes_per_cycle", "receive_bytes_per_cycle"):
        faster = ipusim.load_target(graph.target, overrides={f"exchange.{key}": random.uniform(4, 16)})
        assert price(replace(schedule, target=faster)).cycles.total <= profile.cycles.total


@pytest.mark.parametrize(
    ("shapes", "dtype", "measured"),
    [([10, 10], "float32", 285), ([1024, 1024], "float32", 1815), ([(512, 16), (16, 16)], "float16", 2381)],
)
def test_one_tile_agrees_with_hardware(shapes, dtype, measured):
    """Measured on a Bow in the notebooks of graphcore-research/tessellate-ipu."""
    graph = ipusim.Graph("bow", tiles=1, partials="float16")
    a, b = (graph.input(name, shape, dtype) for name, shape in zip("ab", shapes, strict=True))
    graph.output("y", ops.matmul(a, b) if a.ndim == 2 else ops.add(a, b))
    assert ipusim.estimate(graph).cycles.total == pytest.approx(measured, rel=0.01)
