"""The worked studies run, draw their plots, and show what the manual says that they show."""

import runpy

import numpy as np
import pytest

from support.manual import ROOT


@pytest.fixture
def lines(tmp_path, monkeypatch):
    def of(name):
        monkeypatch.chdir(tmp_path)
        figure = runpy.run_path(str(ROOT / "examples" / "studies" / f"{name}.py"))["figure"]
        assert figure.layout.title.text in (tmp_path / f"{name}.html").read_text(encoding="utf-8")
        return np.array([trace.y for trace in figure.data], float)

    return of


@pytest.mark.thorough
def test_a_mesh_falls_behind_as_tiles_grow(lines):
    crossbar, crossbar_exchange, mesh, mesh_exchange = lines("crossbar_or_mesh")
    assert (np.diff([crossbar, mesh]) < 0).all()
    assert 1 < mesh[0] / crossbar[0] < 1.25 < 1.5 < mesh[-1] / crossbar[-1]
    assert ((mesh_exchange - crossbar_exchange) > 0.7 * (mesh - crossbar)).all()


@pytest.mark.thorough
def test_exchange_always_helps_and_memory_only_until_the_best_plans_fit(lines):
    speeds = lines("exchange_or_memory")
    assert (np.diff(speeds, axis=0) > 0).all()
    assert (speeds[:, -2] > 1.25 * speeds[:, 0]).all()
    np.testing.assert_allclose(speeds[:, -1], speeds[:, -2], rtol=0.01)


@pytest.mark.thorough
def test_faster_offchip_memory_saves_time_and_energy(lines):
    half_ms, half_mj, int4_ms, int4_mj = found = lines("offchip_bandwidth")
    assert (np.diff(found) < 0).all()
    assert half_ms[0] == pytest.approx(2 * 1.035e9 / 6e9 * 1000, rel=0.02)  # All weights but the embedding's stream.
    assert half_ms[0] > 3 * int4_ms[0]
    assert half_ms[-1] == pytest.approx(int4_ms[-1], rel=0.1)
    assert half_mj[-1] > 1.3 * int4_mj[-1]
