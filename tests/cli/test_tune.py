"""`ipusim tune`, and the advice of the other commands: what they print can be pasted."""

import json
import shlex

import onnx
import pytest

from support.browser import chromium, open_page
from support.chips import residual_network

SMALL = "--tiles 8 --set tile_memory_bytes=60000"


@pytest.fixture(autouse=True)
def _model(_own_folder_and_plain_terminal):
    onnx.save(residual_network(4, 64), "a net.onnx")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with open("config.json", "w") as file:  # noqa: PTH123
        json.dump({"model_type": "llama", "vocab_size": 50, "max_position_embeddings": 64, **sizes}, file)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("a net.onnx", "--max-ipus 2 --no-fuse --allow precision"),
        ("a net.onnx", "--goal latency --dim batch=8 --vary exchange.sync_cycles=50,200 --vary offload=none,weights"),
        ("a net.onnx", "--train --optimizer sgd --loss mse --vary batch=4,16 --vary recompute=false,true"),
        ("config.json", "--generate --context 16 --prompt-tokens 4 --vary batch_size=1,4"),
    ],
)
def test_the_best_command_gives_the_best_summary(cli, model, flags):
    best = json.loads(cli(f"tune {SMALL} {flags} --json", model).out)["results"][0]
    _, command, *words = shlex.split(best["command"])
    assert json.loads(cli(command, *words, "--json", "--no-advice").out) == best["summary"]


def test_the_command_names_the_file_of_a_target_that_was_varied(cli, tmp_path):
    (tmp_path / "fast.toml").write_text('format = 1\nbase = "gc200"\nclock_hz = 9e9\n')
    assert cli("tune --tiles 8 --dim batch=4 --vary target=gc200,fast.toml", "a net.onnx").out.endswith(" fast.toml\n")


def test_the_table_ends_with_the_command_on_one_line(cli):
    status, out, _ = cli(f"tune {SMALL} --vary batch=1:64:x4 --vary replicas=1,2", "a net.onnx")
    assert status == 0
    assert "Samples/s" in out
    assert out.endswith(
        "\n  ipusim estimate 'a net.onnx' --set tile_memory_bytes=60000 --tiles 8 --dim batch=64 --replicas 2\n"
    )


def test_the_page_plots_the_results_and_names_stay_text(cli, tmp_path):
    onnx.save(residual_network(4, 64), name := "<img src=x>.onnx")
    flags = f"{SMALL} --vary batch=1:4096:x4 --vary replicas=1,2 --max-latency 2e-5 --report page.html --json"
    document = json.loads(cli(f"tune {flags}", name).out)
    results = document["results"]
    with chromium() as browser:
        page, problems = open_page(browser, tmp_path / "page.html")
        page.wait_for_selector("#tuning .legendtext")
        traces = {trace["name"]: trace for trace in page.evaluate("document.getElementById('tuning').data")}
        assert traces["fits"]["x"] == [each["latency_seconds"] * 1e3 for each in results]
        assert traces["fits"]["y"] == [each["throughput"] for each in results]
        assert traces["best"]["y"] == [results[0]["throughput"]]
        assert min(traces["too slow"]["x"]) > page.evaluate("document.getElementById('tuning').layout.shapes[0].x0")
        assert page.inner_text("pre") == results[0]["command"]
        assert page.locator("tbody tr").count() == document["estimates"]
        assert (page.inner_text("h1"), page.locator("img").count()) == (f"Tuning of {name}", 0)
    assert problems == []


def test_a_plugin_is_refused_where_the_printed_command_would_not_take_it(cli):
    assert "has no --plugin" in cli("tune config.json --generate --plugin ops.py").err


def test_nothing_that_fits_is_status_3(cli):
    status, out, err = cli("tune --tiles 1 --set tile_memory_bytes=9000", "a net.onnx")
    assert (status, out) == (3, "")
    assert "The nearest is with" in err
    assert "--allow precision" in err
    assert "--allow" not in cli("tune --tiles 1 --set tile_memory_bytes=999 --precision float16", "a net.onnx").err


def test_each_suggestion_can_be_added_to_the_command(cli):
    command = f"estimate {SMALL} --json"
    suggestions = json.loads(cli(command, "a net.onnx", "--dim", "batch=2048").out)["suggestions"]
    assert len(suggestions) > 1
    for each in suggestions:
        batch = [] if "dims" in each["options"] else ["--dim", "batch=2048"]
        summary = json.loads(cli(f"{command} {each['flags']}", "a net.onnx", *batch).out)
        assert (summary["memory"]["fits"], summary["cycles"]["total"]) == (True, each["cycles"])


def test_a_suggestion_names_the_chips_that_auto_had_chosen(cli):
    command = "estimate example:mlp --tiles 3 --ipus auto --json"
    suggestions = json.loads(cli(f"{command} --advice").out)["suggestions"]
    (half,) = (each for each in suggestions if each["changes_results"])
    assert json.loads(cli(f"{command} {half['flags']}").out)["cycles"]["total"] == half["cycles"]


def test_there_is_a_search_where_memory_is_short_or_saved_or_if_it_is_asked_for(cli):
    def searches(flags):
        return "suggestions" in json.loads(cli(f"estimate {SMALL} --json {flags}", "a net.onnx").out)

    assert [searches(f"--dim batch=4 {flags}") for flags in ("", "--advice", "--offload weights")] == [
        False,
        True,
        True,
    ]
    assert not searches("--dim batch=2048 --no-advice")


def test_the_summary_comes_first_and_a_saved_profile_keeps_the_advice(cli):
    out = cli(
        f"train {SMALL} --estimate --loss mse --dim batch=4 --optimizer sgd --recompute --profile p", "a net.onnx"
    ).out
    assert out.index("Cycles and memory are estimates") < out.index("What to change") < out.index("without --recompute")
    assert "without --recompute" in cli("report p").out


def test_ctrl_c_in_the_search_leaves_the_summary_and_the_files(cli, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ipusim.sessions.compiler.suggestions", interrupt)
    status, out, _ = cli(f"estimate {SMALL} --dim batch=2048 --profile p", "a net.onnx")
    assert (status, "DOES NOT FIT" in out, (tmp_path / "p").exists()) == (130, True, True)


def test_the_table_has_no_ties_and_warns_if_the_host_is_the_limit(cli):
    words = "tune example:mlp --goal energy --dim batch=4096 --vary exchange.hop_cycles=1,2,3"
    printed = cli(*words.split()).out
    assert "3 of 3 configurations" in printed
    assert printed.count("KiB") == 1
    assert "leave out the host's transfers" in printed
    assert "host" not in cli(*words.split(), "--tiles", "32", "--precision", "float16").out
