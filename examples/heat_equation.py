"""Heat spreading through a plate until it settles: a five-point stencil with halo exchange.

Run it with `ipusim run examples/heat_equation.py:build --tiles 16`, or with Python (add `ray` for that backend).
"""

import sys

import numpy as np

import ipusim
from ipusim import ops

SIZE, GRID = 32, (4, 4)
RATE = 0.2  # diffusivity × time step / spacing², which must be under 1/4
STEPS_PER_CHECK, TOLERANCE = 20, 1e-3


def build(graph: ipusim.Graph) -> None:
    plate = graph.input("plate", (SIZE, SIZE))
    graph.map_blocked(plate, GRID)
    inside = plate[1:-1, 1:-1]  # the edges keep their temperature
    neighbours = plate[:-2, 1:-1], plate[2:, 1:-1], plate[1:-1, :-2], plate[1:-1, 2:]

    # All reads of a compute set come before its writes, so the plate can be updated in place.
    # The shifted views reach one cell into the next tile's block: that halo is the exchange.
    step = graph.compute_set("stencil")
    step.map(lambda u, *around: u + RATE * (sum(around) - 4 * u), inside, *neighbours, out=inside)

    changing = graph.variable((), bool, "changing")
    graph.add(ipusim.Copy(graph.constant(True), changing))
    with graph.record() as body:
        before = ops.map(lambda u: u, plate)
        graph.add(ipusim.Repeat(STEPS_PER_CHECK, ipusim.Execute(step)))
        with graph.scope("convergence"):
            change = ops.reduce(ops.map(lambda u, v: abs(u - v), plate, before), "max")
            ops.map(lambda change: change > TOLERANCE, change, out=changing)
    graph.add(ipusim.RepeatWhile(changing, body, trips=50))
    graph.output("settled", plate)


def with_numpy(plate: np.ndarray) -> np.ndarray:
    plate, before = plate.copy(), np.full_like(plate, np.inf)
    while np.abs(plate - before).max() > TOLERANCE:
        before = plate.copy()
        for _ in range(STEPS_PER_CHECK):
            around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
            plate[1:-1, 1:-1] += RATE * (around - 4 * plate[1:-1, 1:-1])
    return plate


if __name__ == "__main__":
    cold = np.zeros((SIZE, SIZE), np.float32)
    cold[0] = 1  # one hot edge
    with ipusim.Session(build, tiles=16, backend="ray" if "ray" in sys.argv else "local") as session:
        settled = session.run({"plate": cold})["settled"]
    np.testing.assert_allclose(settled, with_numpy(cold), atol=1e-6)
    stencil = next(step for step in session.profile.steps if step.name == "stencil")
    print(f"Settled after {stencil.trips} steps and {session.profile.cycles.total:,} cycles.")
    print(f"Halo bytes that each tile receives in a step:\n{stencil.received_bytes.reshape(GRID)}")
