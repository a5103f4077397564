"""A tile graph by hand: mappings, a view that needs an exchange, a compute set, and a reduction.

Run it with `ipusim run examples/tile_graph.py:build --tiles 4 --show-schedule`, or with Python.
"""

import numpy as np

import ipusim
from ipusim import ops


def build(graph: ipusim.Graph) -> None:
    x = graph.input("x", (8, 8))
    graph.map_blocked(x, (4, 1))  # two rows on each of four tiles

    symmetric = graph.variable((8, 8), name="symmetric")
    graph.set_tile_mapping(symmetric, x.tile_mapping())
    compute_set = graph.compute_set("symmetrise")
    # Each tile needs columns of x as well as its own rows. The scheduler derives that exchange.
    compute_set.map(lambda a, b: (a + b) / 2, x, x.transpose(), out=symmetric)
    graph.add(ipusim.Execute(compute_set))

    graph.output("symmetric", symmetric)
    graph.output("largest", ops.reduce(symmetric, "max"))


if __name__ == "__main__":
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    with ipusim.Session(build, tiles=4) as session:
        outputs = session.run({"x": values})
    np.testing.assert_array_equal(outputs["symmetric"], (values + values.T) / 2)
    for step in session.profile.steps:
        print(f"{step.name}: tiles receive {step.received_bytes.tolist()} bytes")
