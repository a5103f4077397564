import csv
import json
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.usefixtures("model")
def test_json_and_csv_hold_what_estimate_gives(cli):
    base = "--set exchange.sync_cycles=7 --set clock_hz=1e9 --tiles 1400 --spread --no-fuse"
    result = cli(f"sweep model.onnx {base} --vary n=10:1000:x10 --vary target=gc200,bow,gc2 --json --csv rows.csv")
    assert result.status == 0
    printed = json.loads(result.out)
    assert (printed["format"], printed["keys"]) == (1, ["n", "target"])
    rows = printed["rows"]
    assert [row["status"] for row in rows] == ["fits", "fits", "failed"] * 3
    summary = json.loads(cli(f"estimate model.onnx {base} --dim n=100 --target bow --json").out)
    assert (rows[4]["cycles"], rows[4]["seconds"]) == (summary["cycles"]["total"], summary["seconds"])
    with Path("rows.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert saved == [{key: "" if value is None else str(value) for key, value in row.items()} for row in rows]


@pytest.mark.usefixtures("model")
def test_the_table_says_what_fits_and_why_a_point_failed(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    result = cli("sweep model.onnx --dim n=100000 --vary tiles=1,64,8,[red]")
    over = json.loads(cli("estimate model.onnx --dim n=100000 --tiles 1 --json").out)
    text = " ".join(result.out.split())
    assert f"1 does not fit {over['cycles']['total']:,} " in text
    assert "[red] failed" in text
    assert "4 points: 2 fitting, 1 not fitting, 1 failed" in text
    assert "with tiles=64." in text
    assert "No estimate for tiles=[red]: tiles must be a whole number" in text


def test_given_inputs_and_plugins_apply(cli, save_model):
    save_model("g (float[6] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = ai.graphcore.Swept(r) }")
    np.save("s.npy", np.array([2, 3]))
    Path("plugin.py").write_text(
        "from ipusim import ops\nprint('loaded')\n"
        "ops.operator('Swept', domain='ai.graphcore')(lambda node, x: ops.map(lambda x: x * x, x))\n"
    )
    result = cli("sweep model.onnx --vary tiles=1,2 --input s=s.npy --plugin plugin.py --json")
    assert [row["status"] for row in json.loads(result.out)["rows"]] == ["fits", "fits"]


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "--vary"),
        ("--vary n", "KEY=VALUES"),
        ("--vary m=1", "cannot vary m"),
        ("--vary n=1 --vary n=2", "twice"),
        ("--vary n=1 --csv missing/rows.csv", "no folder"),
        ("--vary n=1 --report model.onnx", "same file"),
        ("--vary n=1 --csv a --report a", "same file"),
        ("--vary target=bow,mine.toml --csv mine.toml", "same file"),
        ("--vary tiles=1,2", "every point failed; the first: unbound dimension"),
    ],
)
def test_bad_usage_says_why(cli, words, cause):
    Path("mine.toml").write_text('base = "bow"')
    result = cli(f"sweep model.onnx {words}")
    assert result.status == 2
    assert cause in result.err


def test_the_page_says_what_holds_for_all_points(cli):
    words = "sweep example:mlp --target bow --dim batch=2 --no-fuse --vary tiles=8,16 --report s.html"
    cli(*words.split())
    assert "<li>With --no-fuse --target bow --dim batch=2.</li>" in Path("s.html").read_text(encoding="utf-8")
