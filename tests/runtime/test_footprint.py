import pytest

import ipusim
from ipusim import expr, ops
from ipusim.runtime.footprint import check_footprint
from ipusim.support import host_memory
from support.running import schedule_of


def test_a_tensor_takes_the_hosts_memory_from_the_step_that_writes_it_to_the_last_that_reads_it(monkeypatch):
    graph = ipusim.Graph(tiles=1)
    x = graph.input("x", 1000)
    chain = ops.map(expr.exp, ops.map(expr.cos, ops.map(expr.sin, x)))
    graph.output("y", ops.map(abs, chain[:1]))
    # At most the caller's input and two neighbours in the chain are held at once.
    schedule, limits = schedule_of(graph), {"this machine has": 3 * 4000}
    monkeypatch.setattr(host_memory, "_machine_limits", lambda: limits)
    check_footprint(schedule, "the run")
    limits["this machine has"] -= 1
    with pytest.raises(ipusim.Error, match="the run needs at least"):
        check_footprint(schedule, "the run")
