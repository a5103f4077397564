"""Laws of the cost model, on seeded random models, for one chip and for several.

The laws that plan again have an exception. A product is planned without the cost of its readers, so in a chain of
layers that leaves the tiles nearly idle, its plan can add or save a few supersteps' fixed cycles. Those laws are
therefore held for one layer of any size, and for chains that give each tile some work.
"""

import functools
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import ipusim
from ipusim.scheduler.costs.pricing import price
from ipusim.targets import BUILT_IN, target_values
from support.chips import text_model
from support.effort import examples
from support.running import graph_of, schedule_of

SEEDS = range(examples(40))
BUSY_ELEMENTS = 2048
SYSTEMS = [{}, {}, {}, {}, {"replicas": 2}, {"ipus": 2}, {"tensor_parallel": 2}, {"offload": "weights"}]
# Each takes x of [batch, channels, side, side] to y of the same shape.
LAYERS = [
    "y = Relu(x)",
    "y = Gelu(x)",
    "y = Add(x, bias)",
    "y = Softmax(x)",
    "y = LayerNormalization(x, bias)",
    "y = MatMul(x, dense)",
    "y = MatMul(x, x)",
    "y = Conv <pads = [1, 1, 1, 1]> (x, filters)",
    "y = Conv(x, mixing)",
    "y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)",
    "t = Transpose <perm = [0, 1, 3, 2]> (x) y = Mul(x, t)",
    "t = GlobalAveragePool(x) y = Sub(x, t)",
    "t = ArgMax <axis = 3, keepdims = 0> (x) u = Gather(dense, t) y = Add(x, u)",
]


class Case:
    """A random chain of layers, with the machine and the options for it."""

    def __init__(self, seed, size):
        draw = random.Random(seed)
        channels, side = draw.choice([1, 3, 16, 40]), draw.choice([2, 6, 14, 48])
        self.shape = (draw.choice([2, 4, 6]), channels, side, side)
        layers = ["y = MatMul(x, dense)", *draw.choices(LAYERS, k=draw.randint(0, 3))]
        draw.shuffle(layers)
        if size == "one layer":
            layers = [draw.choice([layer for layer in LAYERS if layer.startswith("y")])]
        body = " ".join(_numbered(layer, number) for number, layer in enumerate(layers))
        weights = {"bias": (side,), "dense": (side, side), "mixing": (channels, channels, 1, 1)}
        weights["filters"] = (channels, channels, 3, 3)
        declared = f"float[n, {channels}, {side}, {side}]"
        self.model = text_model(
            f"g ({declared} x0) => ({declared} x{len(layers)}) {{ {body} }}",
            **{name: np.ones(shape, np.float32) for name, shape in weights.items() if name in body},
        )
        self.options = draw.choice(SYSTEMS if "dense" in body else [{}, {"replicas": 2}]) | {
            "precision": draw.choice([None, "float16"]),
            "partials": draw.choice(["float32", "float16"]),
            "gradients": draw.choice([(), ("dense" if "dense" in body else "x0",)]),
        }
        name = "gc200" if "offload" in self.options else draw.choice(BUILT_IN)
        self.target = ipusim.load_target(name, tiles=draw.choice([1, 5, 64, None]))
        if size == "busy":
            times = math.ceil(BUSY_ELEMENTS * self.target.tiles / math.prod(self.shape))
            self.shape = (times * self.shape[0], *self.shape[1:])

    def schedule(self, target, times=1):
        feeds = {"x0": np.broadcast_to(np.float32(0), (times * self.shape[0], *self.shape[1:]))}
        return schedule_of(graph_of(self.model, feeds, target=target, **self.options))


def _numbered(layer, number):
    names = {"x": f"x{number}", "y": f"x{number + 1}", "t": f"t{number}", "u": f"u{number}"}
    return re.sub(r"\b[xytu]\b", lambda found: names[found[0]], layer)


@functools.cache
def priced(seed, size="any"):
    case = Case(seed, size)
    schedule = case.schedule(case.target)
    return case, schedule, price(schedule)


def with_higher_rates(target, seed):
    """For each rate, and each time that work takes, its key and a target in which only that is better."""
    draw = random.Random(seed)
    for key, value in target_values(target).items():
        factor = draw.choice([1.1, 2, 8])
        if key.endswith(("_per_cycle", "_per_second")):
            yield key, ipusim.load_target(target, overrides={key: value * factor})
        elif key.endswith(("_cycles", "_seconds", "cycles_per_row")) or key.startswith("functions."):
            yield key, ipusim.load_target(target, overrides={key: value / factor})


@pytest.mark.parametrize("seed", SEEDS)
def test_no_step_beats_the_peak_or_a_wire(seed):
    case, _, profile = priced(seed)
    target = case.target
    matrix = target.matrix
    mode = matrix.float32
    if case.options["precision"]:
        mode = matrix.float16_half_partials if case.options["partials"] == "float16" else matrix.float16
    for step in profile.steps:
        assert step.flops <= 2 * mode.inputs * mode.outputs / mode.cycles_per_row * step.compute_cycles.sum()
        assert (step.received_bytes <= target.exchange.receive_bytes_per_cycle * step.exchange_cycles).all()
        assert (step.sent_bytes <= target.exchange.send_bytes_per_cycle * step.exchange_cycles).all()
        seconds = step.exchange_cycles.max() / target.clock_hz
        # Two chips have a wire each way.
        assert step.link_bytes <= 2 * target.link.bytes_per_second * seconds
        assert step.offchip_bytes <= target.offchip.bytes_per_second * seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_a_higher_rate_is_never_slower_for_a_fixed_schedule(seed):
    case, schedule, profile = priced(seed)
    for key, target in with_higher_rates(case.target, seed):
        assert price(replace(schedule, target=target)).cycles.total <= profile.cycles.total, key


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", ["one layer", "busy"])
def test_a_higher_rate_is_at_most_3_percent_slower_when_planned_again(seed, size):
    case, _, profile = priced(seed, size)
    better = [each for each in with_higher_rates(case.target, seed) if not each[0].startswith(("functions.", "host."))]
    for key, target in random.Random(seed).sample(better, 4):
        assert price(case.schedule(target)).cycles.total <= 1.03 * profile.cycles.total, key


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", ["one layer", "busy"])
def test_ten_times_the_work_is_never_cheaper(seed, size):
    case, _, profile = priced(seed, size)
    assert price(case.schedule(case.target, times=10)).cycles.total >= profile.cycles.total
