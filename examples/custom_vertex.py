"""A vertex of your own: a running median, which no built-in operator computes.

Run it with `ipusim run examples/custom_vertex.py:build --tiles 8`, or with Python (add `ray` for that backend).
"""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ipusim
from ipusim import ops

VERTICES, BLOCK, HALO = 8, 64, 2


def running_median(samples: np.ndarray) -> np.ndarray:
    return np.median(sliding_window_view(samples, 2 * HALO + 1), axis=-1)


def cycles(shape: tuple[int, ...]) -> float:
    """Starting the workers, and a sorting network of nine comparisons for each sample."""
    return 185 + 9 * 1.5 * shape[0]


def build(graph: ipusim.Graph) -> None:
    signal = graph.input("signal", VERTICES * BLOCK)
    graph.map_blocked(signal, VERTICES)
    # Row i is what vertex i reads: its own block, and the ends of its neighbours'.
    blocks = signal.pad([(BLOCK, BLOCK)]).reshape(-1, BLOCK)
    windows = ops.concatenate([blocks[:-2, -HALO:], blocks[1:-1], blocks[2:, :HALO]], axis=1)

    smooth = graph.variable((VERTICES, BLOCK), name="smooth")
    compute_set = graph.compute_set("median")
    compute_set.add_vertices(ipusim.Vertex(running_median, cycles), windows, out=smooth)
    graph.add(ipusim.Execute(compute_set))
    graph.output("smooth", smooth.flatten())


if __name__ == "__main__":
    with ipusim.Session(build, tiles=8, backend="ray" if "ray" in sys.argv else "local") as session:
        inputs = session.random_inputs()
        outputs = session.run(inputs)
    np.testing.assert_array_equal(outputs["smooth"], running_median(np.pad(inputs["signal"], HALO)))
    print(f"Matches NumPy, in {session.profile.cycles.total:,} cycles.")
