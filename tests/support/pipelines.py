"""A profile of two chips, small enough to check by hand."""

import numpy as np

from ipusim.profiling.profile import Chip, Memory, Operator, Profile, Span, Step


def two_chip_profile(micro_batches=3, clock_hz=1e9):
    """For each micro-batch: 1,000 cycles on chip 0, a copy of 200, and 400 on chip 1 while chip 0 goes on."""

    def step(name, shares, sync, exchange, compute, received, live, **more):
        arrays = map(np.array, (exchange, compute, received, received[::-1], live))
        return Step(name, shares, micro_batches, sync, *arrays, **more)

    copy = {"flops": 0, "chips": (0, 1), "link_bytes": 16}
    later = {"flops": 80, "chips": (1,), "hidden_trips": micro_batches - 1}
    steps = (
        step("matmul", ((0, 1.0),), 100, [0, 300], [600, 300], [0, 40], [10, 30], flops=5000, split="rows 2"),
        step("copy", ((0, 1.0),), 50, [150] * 4, [0] * 4, [0, 0, 8, 8], [1, 3, 5, 7], **copy),
        step("map", ((1, 3.0), (2, 1.0)), 0, [0, 0], [400, 0], [0, 0], [70, 50], **later),
    )
    operators = (Operator("product", "MatMul"), Operator("bias", "Add"), Operator("relu", "Relu"))
    peaks = np.array([10, 30, 70, 50])
    memory = Memory(100, peaks, 0 * peaks, 0 * peaks, 2, 2, ())
    spans = tuple(Span(0, 3, 1200 * part, part) for part in range(micro_batches))
    return Profile(Chip("chip", 2, 2, clock_hz), operators, steps, memory, 0, micro_batches=micro_batches, spans=spans)
