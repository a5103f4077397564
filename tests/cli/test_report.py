"""Saved profiles, advice for a model that does not fit, and users' operators on the command line."""

import json
from pathlib import Path

import onnx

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
