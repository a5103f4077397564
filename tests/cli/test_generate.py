import csv
import json
import re
from pathlib import Path

import pytest

import ipusim
from support.decoders import RECITED, reciter, session

SHOWN = RECITED.replace("\x1b", r"\x1b")
COMMAND = "generate model --tiles 1"


@pytest.fixture(autouse=True)
def _model(tmp_path):
    reciter(tmp_path / "model", chat_template="{{ messages[0].content }}c")


def test_text_streams_in_whole_characters_and_stays_text(cli):
    result = cli(f"{COMMAND} --prompt a")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith(f"{SHOWN}\n\nModel: 2,352 parameters")
    assert "for 1 prompt and a context of 22" in result.out
    assert cli(f"{COMMAND} --prompt a --max-new-tokens 3").out.startswith(" b\ufffd\n\n")


def test_several_prompts_are_one_batch(cli):
    out = cli(f"{COMMAND} --prompt a --prompt c --prompt d --micro-batches 2").out
    assert out.startswith(f"After prompt 1:\n{SHOWN}\n\nAfter prompt 2:\n\nd\n\nAfter prompt 3:\n\n\n")
    assert "for 4 prompts" in out


def test_json_is_alone_on_standard_output(cli):
    result = cli(f"{COMMAND} --prompt a --chat --context 16 --json --show-ops --show-schedule")
    summary = session(Path("model"), context=16, tiles=1, precision="float16").estimate(2).summary()
    assert json.loads(result.out) == summary | {"results": [{"tokens": [11, 12, 13], "text": "\nd"}]}
    assert re.search(r"Prefill:.*/head.*Decoding:.*/head.*prefill.*Step 0.*decoding.*Step 0", result.err, re.DOTALL)


def test_an_estimate_shows_and_saves_both_programs(cli):
    files = "--profile p --trace t.json --csv o.csv --report r.html"
    result = cli(f"generate model/config.json --estimate --tiles 2 --prompt-tokens 6 {files}")
    text = " ".join(result.out.split())
    assert re.search(r"prefill.*Cycles: .*decoding.*Cycles: .*context of 26 .* for 6 tokens of prompt", text)
    for suffix, tokens in (("", "1"), (".prefill", "26")):
        profile = ipusim.load_profile(f"p{suffix}")
        assert dict(profile.settings)["tokens"] == tokens
        assert f"Cycles: {profile.cycles.total:,} " in text
        assert all(Path(name.format(suffix)).stat().st_size for name in ("t{}.json", "o{}.csv", "r{}.html"))
    assert "Program: one step of decoding" in cli("report p").out


def test_a_decoders_advice_names_its_own_flags(cli):
    advised = cli("generate model/config.json --estimate --tiles 2 --advice").out
    assert "--batch-size" in advised
    assert "--dim" not in advised


def test_a_model_that_does_not_fit_says_what_would(cli):
    words = f"{COMMAND} --prompt a --max-new-tokens 2 --context 64"
    needed_bytes = json.loads(cli(f"{words} --estimate --json").out)["prefill"]["memory"]["max_tile_bytes"]
    words += f" --set tile_memory_bytes={needed_bytes * 3 // 4}"
    refused = cli(words)
    assert refused.status == 3
    assert "Memory: DOES NOT FIT on 1 chip" in refused.out
    assert re.search(r"It fits with any of:\n(  .*\n)*  --context 32 \(", refused.err)
    assert "--dim" not in refused.out + refused.err
    estimated = cli(f"{words} --estimate")
    assert (estimated.status, estimated.err) == (0, refused.err.replace("Error", "Note"))
    assert cli(f"{words} --allow-oom").out.startswith(" b\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give a --prompt"),
        ("--prompt a --prompt-tokens 3", "give a --prompt"),
        ("--prompt=", "a prompt is empty"),
        ("--prompt abc --context 3", "4 tokens, but the context is 3"),
        ("--estimate --prompt-tokens 9 --context 8", "must fit the context"),
        ("--estimate --prompt-tokens 0", "prompt_tokens must be"),
        ("--prompt a --max-new-tokens 0", "max_new_tokens must be"),
        ("--prompt a --micro-batches 0", "micro_batches must be"),
        ("--prompt a --top-k 3", "give a temperature"),
        ("--estimate --trace model/config.json", "same file"),
        ("--estimate --trace a.prefill.json --profile a.json", "same file"),
    ],
)
def test_bad_usage_says_why(cli, words, cause):
    result = cli(f"{COMMAND} {words}")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_a_sweep_holds_what_estimates_give(cli):
    words = "sweep model --generate --tiles 1 --prompt-tokens 6 --vary context=4,16 --vary batch-size=2"
    rows = json.loads(cli(f"{words} --json --csv rows.csv").out)["rows"]
    summary = json.loads(cli(f"{COMMAND} --estimate --prompt-tokens 6 --context 16 --batch-size 2 --json").out)
    assert [row["status"] for row in rows] == ["failed", "fits"]
    shared = summary.keys() & rows[1].keys()
    assert shared >= {"time_to_first_token_seconds", "time_per_token_seconds", "tokens_per_second", "total_ipus"}
    assert {key: rows[1][key] for key in shared} == {key: summary[key] for key in shared}
    with Path("rows.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert saved == [{key: "" if value is None else str(value) for key, value in row.items()} for row in rows]
    text = " ".join(cli(words).out.split())
    assert "Status Chips First token Per token Tokens/s J/token Fullest tile" in text
    assert "Soonest first token that fits" in text
    assert "are for --generate" in cli("sweep example:mlp --vary tiles=1 --context 8").err
