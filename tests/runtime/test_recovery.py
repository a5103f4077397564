"""The repeating of lost runs, on tiles in this process that stand in for actors."""

import numpy as np

import ipusim
from ipusim.runtime.backend import TilesLostError
from ipusim.runtime.home import Home
from ipusim.runtime.local import LocalBackend


class MortalBackend(LocalBackend):
    is_lost = False

    def run(self, inputs, progress):
        if self.is_lost:
            raise TilesLostError("the test said so")
        return super().run(inputs, progress)


def running_total(graph):
    total = graph.variable(4, initial=0)
    ipusim.ops.add(total, graph.input("x", 4), out=total)
    graph.output("total", total)


def test_lost_runs_are_repeated_with_their_own_inputs_although_the_caller_reuses_its_array(monkeypatch):
    backends = []
    monkeypatch.setattr(Home, "start", lambda *_, **__: backends.append(MortalBackend(2)) or backends[-1])
    monkeypatch.setattr("ipusim.runtime.recovery._JOURNAL_SECONDS", 1000)
    session, x = ipusim.Session(running_total, tiles=2, spread=True, backend="ray"), np.empty(4, np.float32)
    for value in (1, 10):
        x[:] = value
        session.run({"x": x})
    backends[0].is_lost, x[:] = True, 100
    assert session.run({"x": x})["total"].tolist() == [111] * 4
    assert len(backends) == 2
