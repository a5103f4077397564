import numpy as np

import ipusim
from ipusim import ops


def test_the_hosts_arrays_are_never_written_to():
    graph = ipusim.Graph(tiles=3)
    whole, part = graph.input("whole", 40_000), graph.input("part", 40_000)
    ops.scale(whole, 2, out=whole)
    ops.scale(part[:5], 2, out=part[:5])
    graph.output("y", ops.add(whole, part))
    session, ones = ipusim.Session(graph), np.ones(40_000, np.float32)
    ones.flags.writeable = False
    for _ in range(2):
        np.testing.assert_array_equal(session.run({"whole": ones, "part": ones})["y"], 3 + (np.arange(40_000) < 5))
