"""Saved profiles, advice for a model that does not fit, and users' operators on the command line."""

import json
from pathlib import Path

import onnx
import pytest

import ipusim

PLUGIN = Path(__file__).parents[2] / "examples" / "custom_operator.py"


def test_a_model_that_does_not_fit_still_has_its_profile_written(cli):
    refused = cli("run example:mlp --tiles 2 --json --profile p")
    assert refused.status == 3
    assert "--precision float16 (fullest tile" in refused.err
    assert json.loads(cli("report p --json").out) == json.loads(refused.out)
    assert "DOES NOT FIT" in cli("report p").out
    assert "--precision float16" in cli("estimate example:mlp --tiles 2").err
    assert cli("run example:mlp --tiles 2 --precision float16").status == 0


def test_the_memory_proportion_reaches_the_planner(cli):
    roomy, tight = (
        json.loads(cli(f"estimate example:mlp --tiles 16 --dim batch=512 --json --memory-proportion {share}").out)
        for share in (0.6, 0.05)
    )
    assert tight["memory"]["max_tile_bytes"] < roomy["memory"]["max_tile_bytes"]
    assert "from 0 to 1" in cli("estimate example:mlp --memory-proportion 60").err


def test_a_plugin_adds_an_operator(cli):
    text = '<ir_version: 9, opset_import: ["": 18, "com.example": 1]> g (float[4] x) => (float[4] y)'
    onnx.save(onnx.parser.parse_model(text + " { y = com.example.FakeQuantize(x) }"), "model.onnx")
    assert "FakeQuantizeGrad" in cli("run model.onnx --grad x --plugin", str(PLUGIN)).out
    assert "com.example.FakeQuantize" in cli("ops --plugin", str(PLUGIN)).out
    assert cli("ops --plugin missing.py").status == 2


@pytest.mark.parametrize("command", ["run", "estimate"])
def test_every_file_is_written_also_for_a_model_that_does_not_fit(cli, command):
    cli(f"{command} example:mlp --tiles 2 --profile p --report r.html --trace t.json --csv o.csv")
    assert not ipusim.load_profile("p").memory.fits
    assert cli("report p --report r2.html --trace t2.json --csv o2.csv").status == 0
    for first, second in (("r.html", "r2.html"), ("t.json", "t2.json"), ("o.csv", "o2.csv")):
        assert Path(first).read_bytes() == Path(second).read_bytes() != b""


def test_two_profiles_are_compared_operator_by_operator(cli, save_model):
    save_model("g (float[512] x) => (float[512] y) { [both] a = Exp(x) [old] y = Tanh(a) }", "a.onnx")
    save_model("g (float[4096] x) => (float[4096] y) { [both] a = Exp(x) [new] y = Softmax(a) }", "b.onnx")
    before = json.loads(cli("estimate a.onnx --tiles 2 --no-fuse --no-in-place --profile a --json").out)
    after = json.loads(cli("estimate b.onnx --tiles 2 --no-fuse --profile b --json").out)
    old, new = ({op["name"]: op["cycles"] for op in each["ops"]} for each in (before, after))
    compared = json.loads(cli("report a b --json --report c.html").out)
    assert (compared["before"], compared["after"]) == (before, after)
    assert {op["name"]: (op["before_cycles"], op["after_cycles"]) for op in compared["ops"]} == {
        "both": (old["both"], new["both"]),
        "old": (old["old"], None),
        "new": (None, new["new"]),
    }
    changes = [op["change_cycles"] for op in compared["ops"]]
    assert changes == sorted(changes, key=abs, reverse=True)
    assert sum(changes) == after["cycles"]["total"] - before["cycles"]["total"]
    assert Path("c.html").exists()
    lines = [line.split() for line in cli("report a b").out.splitlines()]
    assert ["old", "(Tanh)", f"{old['old']:,}", "-", f"-{old['old']:,}"] in lines
    assert "No operator's cycles differ" in cli("report a a").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("p --report p", "the same file"),
        ("p q --report q", "the same file"),
        ("p --report x --csv x", "the same file"),
        ("p --report absent/r.html", "no folder"),
        ("p q --csv o.csv", "--csv is for one profile"),
        ("p q --show-schedule", "--show-schedule is for one profile"),
        ("p cut", "cut is a truncated or damaged profile"),
    ],
)
def test_bad_uses_of_report_are_refused_and_change_nothing(cli, arguments, cause):
    data = (Path(__file__).parents[1] / "data" / "logsumexp_v1.profile").read_bytes()
    files = {"p": data, "q": data, "cut": data[:-9]}
    for name, content in files.items():
        Path(name).write_bytes(content)
    refused = cli(f"report {arguments}")
    assert refused.status == 2
    assert cause in " ".join(refused.err.split())
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == files
