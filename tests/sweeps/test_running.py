import itertools
import json

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import ops
from ipusim.sessions import sources
from ipusim.sweeps.study import Study


def model_with(dimension="n"):
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[{dimension}, 64] x, float[64, 64] w) => (float[{dimension}, 64] y) {{
            p = MatMul(x, w) q = Exp(p) y = Tanh(q)
        }}"""
    )


def assert_is_estimate(row, profile):
    summary = profile.summary()
    assert row["cycles"] == summary["cycles"]["total"]
    assert row["exchange_cycles"] == summary["cycles"]["exchange"]
    assert row["status"] == ("fits" if summary["memory"]["fits"] else "does not fit")
    assert row["total_ipus"] == summary["target"]["ipus"]
    for key in ("seconds", "flops", "samples_per_second", "max_tile_bytes", "tile_capacity"):
        assert row[key] == (summary | summary["memory"])[key]


def test_each_row_is_the_estimate_of_its_point():
    grid = {"n": np.array([3, 200]), "target": ["gc2", "bow"], "exchange.sync_cycles": range(10, 30, 10)}
    base = {"tiles": 8, "precision": "float16", "gradients": ["w"]}
    rows = ipusim.sweep(model_with(), grid, overrides={"clock_hz": 5e8}, **base)
    assert [tuple(row.values())[:3] for row in rows] == list(itertools.product(*grid.values()))
    assert json.loads(json.dumps(rows)) == rows
    assert len({(row["cycles"], row["tile_capacity"]) for row in rows}) == 8
    for row in rows:
        overrides = {"clock_hz": 5e8, "exchange.sync_cycles": row["exchange.sync_cycles"]}
        target = ipusim.load_target(row["target"], overrides=overrides)
        assert_is_estimate(row, ipusim.estimate(model_with(), dims={"n": row["n"]}, target=target, **base))


def test_options_can_be_varied():
    values = {"target": "gc2", "tiles": 3, "precision": "float16", "partials": "float16", "half_overflow": "clip"}
    values |= {"memory_proportion": 0.0, "seed": 1, "ipus": 2, "micro_batches": 2, "replicas": 2}
    values |= {"fuse": False, "in_place": False, "fold_batch_norm": False, "idioms": False}
    values |= {"spread": True, "stochastic_rounding": True, "recompute": True, "planner": lambda _, plans: plans[-1]}
    for name, value in values.items():
        (row,) = ipusim.sweep(model_with(), {name.replace("_", "-"): [value]}, dims={"n": 8}, tiles=4)
        assert_is_estimate(row, ipusim.estimate(model_with(), dims={"n": 8}, **{"tiles": 4, name: value}))


def test_the_options_of_training_can_be_varied_with_an_optimizer():
    base, grid = {"dims": {"batch": 8}, "tiles": 64}, {"optimizer_precision": ["float16"], "clip_norm": [None, 1.0]}
    rows = ipusim.sweep("example:mlp", grid, optimizer=ipusim.LAMB(), loss="mse", **base)
    for row, limit in zip(rows, grid["clip_norm"], strict=True):
        options = {"loss": "mse", "optimizer_precision": "float16", "clip_norm": limit}
        assert_is_estimate(row, ipusim.TrainingSession("example:mlp", ipusim.LAMB(), **options, **base).estimate())
    assert all("is for training" in row["message"] for row in ipusim.sweep("example:mlp", grid, **base))


def test_a_split_can_be_varied():
    base = {"dims": {"n": 8}, "tiles": 4}
    rows = ipusim.sweep(model_with(), {"split.*": ["rows:4", {"rows": 1, "inner": 2}]}, **base)
    for row, split in zip(rows, [{"rows": 4}, {"rows": 1, "inner": 2}], strict=True):
        assert_is_estimate(row, ipusim.estimate(model_with(), splits={"*": split}, **base))


def test_a_pin_can_be_varied():
    base = {"dims": {"n": 8}, "tiles": 4, "ipus": 2}
    good, bad = ipusim.sweep(model_with(), {"pin.*": [1, 2]}, **base)
    assert_is_estimate(good, ipusim.estimate(model_with(), pins={"*": 1}, **base))
    assert "the chip of * must be" in bad["message"]


def test_a_point_that_does_not_fit_or_fails_is_a_row():
    over, failed, good = ipusim.sweep(model_with(), {"tile_memory_bytes": [1000, 0, 10**6]}, dims={"n": 4}, tiles=4)
    assert [row["status"] for row in (over, failed, good)] == ["does not fit", "failed", "fits"]
    assert list(over) == list(failed) == list(good)
    assert f"{over['max_tile_bytes'] - 1000:,} bytes over" in over["message"]
    assert "tile_memory_bytes must be a whole number" in failed["message"]
    assert failed["cycles"] is None


def test_prefixes_tell_keys_of_one_name_apart():
    grid = {"dim.tiles": [5], "option.tiles": [2000], "target.tiles": [1472, 2048]}
    small, large = ipusim.sweep(model_with("tiles"), grid)
    assert small["status"] == "failed"
    target = ipusim.load_target(overrides={"tiles": 2048})
    assert_is_estimate(large, ipusim.estimate(model_with("tiles"), dims={"tiles": 5}, target=target, tiles=2000))
    with pytest.raises(ipusim.Error, match=r"option\.tiles or dim\.tiles or target\.tiles"):
        ipusim.sweep(model_with("tiles"), {"tiles": [5]})
    assert ipusim.sweep(model_with(), {"tiles": [2048]}, dims={"n": 1})[0]["status"] == "failed"


def test_a_dimension_does_not_overwrite_a_column():
    (row,) = ipusim.sweep(model_with("seconds"), {"seconds": [5]}, tiles=2)
    assert row["dim.seconds"] == 5
    assert row["seconds"] < 1


@pytest.mark.parametrize(
    ("grid", "keywords", "cause"),
    [
        ({"n": [1], "tils": [4]}, {}, "did you mean tiles"),
        ({"sync_cycles": [4]}, {}, "did you mean exchange.sync_cycles"),
        ({"dim.m": [4]}, {}, "did you mean dim.n"),
        ({"pins": [{}]}, {}, "pin.NODE"),
        ({"n": [1], "dim.n": [2]}, {}, "varied twice"),
        ({"fuse": [True, "flase"]}, {}, "true or false"),
        ({"target": ["gc200", "gc300"]}, {}, "neither built in"),
        ({"precision": "float16"}, {}, "must be a list"),
        ({"clock_hz": [float("nan")]}, {}, "finite"),
        ({"n": []}, {}, "no values"),
        ({}, {}, "at least one key"),
        ({"n": itertools.count()}, {}, "limit of 10,000"),
        ({"n": range(101), "tiles": range(100)}, {}, "limit of 10,000"),
        ({"n": [1]}, {"overrides": {"clock": 1}}, "no value called clock"),
        ({"n": [1]}, {"dims": {"m": 1}}, "no symbolic dimension called m"),
        ({"n": [1]}, {"actors": 2}, "for the ray backend"),
    ],
)
def test_a_mistake_is_refused_before_any_point(grid, keywords, cause, monkeypatch):
    monkeypatch.setattr(Study, "outcome", lambda *_: pytest.fail("a point was estimated"))
    with pytest.raises(ipusim.Error, match=cause):
        ipusim.sweep(model_with(), grid, **keywords)


def test_the_file_is_read_once_and_its_external_data_is_found(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[n, 6] x) => (float[m, 3] y) { r = Reshape(x, s) y = Exp(r) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, 3]), "s"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    expected = ipusim.estimate(path, dims={"n": 2}, tiles=2)
    rows = ipusim.sweep(path, {"n": [1, 2]}, tiles=2, progress=lambda *_: path.unlink(missing_ok=True))
    assert_is_estimate(rows[1], expected)


def test_an_example_is_built_once_and_keeps_its_batch(monkeypatch):
    built, load = [], sources.load_example
    monkeypatch.setattr(sources, "load_example", lambda *arguments: built.append(1) or load(*arguments))
    rows = ipusim.sweep("example:logsumexp", {"tiles": [2, 4]})
    assert len(built) == 1
    assert_is_estimate(rows[1], ipusim.estimate("example:logsumexp", tiles=4))


def test_a_function_builds_its_graph_for_each_point():
    def build(graph):
        x = graph.input("x", (4096 // (graph.target.tiles - 3),), np.float32)
        graph.output("y", ops.map(lambda x: x * x, x))

    broken, good = ipusim.sweep(build, {"tiles": [3, 4]})
    assert broken["message"].startswith("ZeroDivisionError")
    assert_is_estimate(good, ipusim.estimate(build, tiles=4))
    with pytest.raises(ipusim.Error, match="give a function"):
        ipusim.sweep(ipusim.Graph(), {"tiles": [3]})
