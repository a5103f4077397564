"""The views for large models and for training, in a real browser and against what `--json` prints."""

import contextlib
import dataclasses
import io
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli import main
from ipusim.profiling.profile import Suggestion
from support import decoders
from support.browser import open_page
from support.pages import chart, check_figures, drawn, in_bytes, layered_model, place, press, rows, show_view

TRAINING = (
    "--estimate --loss mse --optimizer adam --ipus 2 --micro-batches 4 --replicas 2 --recompute --tiles 4 "
    "--dim batch=256 --set exchange.sync_cycles=99"
)
FLAGS = "--dim '<b>=2' --precision float16"


def opened(browser, profile, folder):
    ipusim.save_report(profile, folder / "report.html")
    page, problems = open_page(browser, folder / "report.html")
    drawn(page)
    return page, problems


@pytest.fixture(scope="module")
def step(browser, tmp_path_factory):
    """The page, the profile and the JSON of a pipelined and replicated training step."""
    folder = tmp_path_factory.mktemp("step")
    onnx.save(layered_model(), folder / "model.onnx")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        files = [str(folder / "model.onnx"), "--profile", str(folder / "p")]
        assert main(["train", *files, "--json", *TRAINING.split()]) == 0
    found = Suggestion("{}", FLAGS, 1000, 8, 500, 2048, 4, 1.5, changes_results=True)
    other = dataclasses.replace(found, flags="--ipus 1", speedup=1.125, changes_results=False)
    profile = dataclasses.replace(ipusim.load_profile(folder / "p"), suggestions=(found, other))
    page, problems = opened(browser, profile, folder)
    yield page, profile, json.loads(out.getvalue())
    assert problems == []


def number(text):
    return 0 if text == "–" else int(text.replace(",", ""))  # noqa: RUF001


def listed(page):
    """The table of operators by its first column, each row by its headings."""
    headings = page.locator("#operator-table th").all_text_contents()
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows(page, "operator-table")}


def cycles_of(row):
    return number(row["Cycles"]), number(row["Own cycles"])


def sums(entries):
    return tuple(sum(each[key] for each in entries) for key in ("cycles", "own_cycles"))


def test_the_summary_says_the_program_the_target_the_passes_and_the_roles(step):
    page, _, summary = step
    keys = check_figures(page, summary)
    assert {f"cycles_by_pass.{name}" for name in ("forward", "recompute", "backward", "optimizer")} <= keys
    assert {f"memory_by_role.{role}.chip_bytes" for role in ("weights", "optimizer", "activations", "code")} <= keys
    assert page.inner_text("#program") == "a training step"
    assert "gc200 with exchange.sync_cycles = 99 (not 150)" in page.inner_text("#changes")
    drawn_bytes = [2 * 2**20 * sum(layer["x"]) for layer in chart(page, "role-chart", "data")]
    assert drawn_bytes == [sizes["chip_bytes"] for sizes in summary["memory_by_role"].values()]


def test_modules_open_and_have_the_totals_of_the_json(step):
    page, _, summary = step
    modules = {each["name"]: each for each in summary["modules"]}
    show_view(page, "Layers added up")
    found = listed(page)
    assert cycles_of(found["blocks.*"]) == sums([modules[f"blocks.{layer}"] for layer in range(4)])
    assert cycles_of(found["up"]) == sums([modules[f"blocks.{layer}/up"] for layer in range(4)])
    backward = [op for op in summary["ops"] if "/up/" in op["node"] and op["pass"] == "backward"]
    assert number(found["up"]["Backward"]) == sums(backward)[0]

    show_view(page, "Modules")
    while page.locator("#operator-table [aria-expanded=true]").count():
        press(page, "#operator-table [aria-expanded=true] >> nth=0")
    top = listed(page)
    assert sum(number(row["Cycles"]) for row in top.values()) == summary["cycles"]["total"]
    press(page, "#operator-table button:text-is('blocks.2')")
    assert cycles_of(listed(page)["up"]) == sums([modules["blocks.2/up"]])
    assert set(listed(page)) - set(top) == {"up", "Tanh", "down"}


def test_types_and_any_search_are_totalled(step):
    page, _, summary = step
    show_view(page, "Types")
    assert {name: cycles_of(row) for name, row in listed(page).items()} == {
        each["type"]: sums([each]) for each in summary["types"]
    }
    page.fill("#operator-search", "BLOCKS.*/matmul backward -down")
    found = [op for op in summary["ops"] if op["node"].endswith("up/MatMul") and op["pass"] == "backward"]
    cycles, own = sums(found)
    assert page.inner_text("#operator-total") == (
        f"{len(found)} of {len(summary['ops'])} operators: {cycles:,} cycles, "
        f"{cycles / summary['cycles']['total']:.1%} of the run; {own:,} own cycles"
    )
    show_view(page, "Operators")
    assert {name: cycles_of(row) for name, row in listed(page).items()} == {op["name"]: sums([op]) for op in found}
    page.fill("#operator-search", "")


def test_a_micro_batch_is_followed_there_and_back(step):
    page, profile, _ = step
    bars = chart(page, "pipeline-chart", "data[0]")
    blocks = list(zip(bars["customdata"], bars["y"], bars["base"], bars["x"], strict=True))
    own = [event for event in profile.events() if event.micro_batch == 2 and not profile.steps[event.step].chips[1:]]
    lengths = [event.trips * profile.steps[event.step].trip_cycles.total for event in own]
    way = sorted((start, length, chip, name) for (part, name, _), chip, start, length in blocks if part == 2)
    assert sum(length for _, length, _, _ in way) == sum(lengths)
    assert [*dict.fromkeys(block[2:] for block in way)] == [
        (0, "forward"),
        (1, "forward"),
        (1, "backward"),
        (0, "backward"),
    ]

    start, length, chip, _ = way[-1]
    page.mouse.click(*place(page, "pipeline-chart", start + length / 2, chip))
    page.wait_for_selector("#followed:has-text('Micro-batch 2')")
    assert f"from cycle {own[0].start_cycle:,} to {own[-1].start_cycle + lengths[-1]:,}," in page.inner_text(
        "#followed"
    )
    assert [(arrow["ay"], arrow["y"]) for arrow in chart(page, "pipeline-chart", "layout.annotations")] == [
        (0, 1),
        (1, 0),
    ]
    press(page, "#followed button")
    assert "Micro-batch 2" in " ".join(page.inner_text("#step-facts").split())


def test_the_chips_table_names_nodes_and_keeps_state_apart_from_weights(step):
    page, _, summary = step
    chips, nodes = rows(page, "chip-table"), [node.name for node in layered_model().graph.node]
    assert (chips[0][1], nodes.index(chips[0][2]) + 1) == (nodes[0], nodes.index(chips[1][1]))
    weights = 2 * sum(in_bytes(row[7]) for row in chips)
    assert weights == pytest.approx(summary["memory_by_role"]["weights"]["chip_bytes"], abs=4 * 0.05 * 2**10)


def test_liveness_has_the_steps_of_one_chip_and_lists_all_that_a_step_holds(step):
    page, profile, _ = step
    memory = profile.memory
    chip, tile = divmod(memory.fullest_tile, 4)
    own = {number: each for number, each in enumerate(profile.steps) if chip in each.chips}
    code_bytes = memory.code_bytes[memory.fullest_tile]
    held = [each.live_bytes[4 * each.chips.index(chip) + tile] + code_bytes for each in own.values()]
    layers = chart(page, "liveness-chart", "data")
    assert layers[0]["x"] == list(range(len(own))) != list(range(len(profile.steps)))
    np.testing.assert_array_equal(1024 * np.sum([layer["y"] for layer in layers], axis=0), held)

    page.locator("#liveness-chart").evaluate("chart => chart.emit('plotly_click', {points: [{x: 3}]})")
    assert page.inner_text("#live-title").startswith(f"Live in step {[*own][3]} ")
    press(page, "#live-table button:text-is('Show more')")
    sizes = [in_bytes(row[2]) for row in rows(page, "live-table")]
    assert sum(sizes) == pytest.approx(held[3], abs=0.05 * 2**10 * sum(size > 1024 for size in sizes))


def test_a_step_names_its_slowest_tile_and_the_split_of_its_plan(step):
    page, profile, _ = step
    show_view(page, "Operators")
    page.fill("#operator-search", "blocks.3/down/matmul forward")
    press(page, "#operator-table td button")
    page.fill("#operator-search", "")
    shown = profile.steps[int(page.inner_text("#step-title").split()[1].rstrip(":"))]
    assert f"tile {shown.compute_cycles.argmax()} of chip 1 in compute" in page.inner_text("#step-facts")
    flag = page.text_content("#step-facts .copyable code")
    assert shlex.split(flag) == ["--split", f"/blocks.3/down/MatMul={shown.plan[1]}"]


def test_suggestions_show_their_flags_and_gains(step):
    page, _, _ = step
    first, second = rows(page, "suggestion-table")
    assert first == [f"{FLAGS}Copy changes results", "1.50×", "376 ns", "1,000", "4", "2.0 KiB"]
    assert second[:2] == ["--ipus 1Copy", "1.13×"]
    press(page, "#suggestion-table button:text-is('Copy') >> nth=0")
    assert page.evaluate("getSelection().toString()") == FLAGS


@pytest.mark.thorough
def test_a_decoders_page_divides_a_request_and_shows_the_cache(browser, tmp_path):
    profile = decoders.session("llama", context=32, tiles=8).estimate(10).decode
    page, problems = opened(browser, dataclasses.replace(profile, suggestions=()), tmp_path)
    keys = check_figures(page, profile.summary())
    assert {"request.cycles.prefill", "request.cycles.decode", "memory_by_role.cache.chip_bytes"} <= keys
    assert page.inner_text("#program") == "one step of decoding"
    assert page.inner_text("#search-outcome").startswith("A search found no change")
    assert problems == []


@pytest.mark.thorough
def test_a_long_pipeline_draws_its_ends_and_any_micro_batch_that_is_followed(browser, tmp_path):
    profile = ipusim.estimate(layered_model(), tiles=2, ipus=4, micro_batches=1000, dims={"batch": 1000})
    page, problems = opened(browser, profile, tmp_path)

    def parts():
        return {part for part, _, _ in chart(page, "pipeline-chart", "data[0].customdata")}

    assert parts() & {0, 500, 999} == {0, 999}
    page.fill("#follow", "500")
    assert 500 in parts()
    assert problems == []


@pytest.mark.thorough
def test_a_profile_of_version_2_has_its_pipeline_and_memory_without_passes_or_roles(browser, tmp_path):
    profile = ipusim.load_profile(Path(__file__).parents[1] / "data" / "mlp_v2.profile")
    page, problems = opened(browser, profile, tmp_path)
    assert "cycles.total" in check_figures(page, profile.summary())
    assert {part for part, _, _ in chart(page, "pipeline-chart", "data[0].customdata")} == {0, 1}
    layers = chart(page, "memory-chart", "data")
    assert [layer["name"] for layer in layers] == ["code", "weights and state", "temporary data"]
    assert page.is_hidden("#roles")
    assert "--advice searches" in page.inner_text("#search-outcome")
    assert problems == []


@pytest.mark.parametrize(("tiles", "block"), [(23, 1), (70**2, 2)])
def test_a_mesh_is_drawn_for_the_run_and_for_a_step(browser, tmp_path, tiles, block):
    target = ipusim.load_target(overrides={"tiles": tiles, "exchange.topology": "mesh"})
    profile = ipusim.estimate("example:mlp", target=target, dims={"batch": 64})
    page, problems = opened(browser, profile, tmp_path)
    assert {"energy_joules", "average_watts", "energy_by_cause.exchange"} <= check_figures(page, profile.summary())

    def check(loads, cycles):
        busy = 100 * loads.reshape(profile.chip.mesh_shape) / target.exchange.wire_bytes_per_cycle / cycles
        for name, both in (("mesh-rows", busy[:2]), ("mesh-columns", busy[2:])):
            expected = both.reshape(2, -1, block, busy.shape[2] // block, block).max(axis=(0, 2, 4))
            np.testing.assert_allclose(chart(page, name, "data[0].z"), expected)

    check(sum(step.mesh_bytes for step in profile.steps if step.hops), profile.cycles.total)
    press(page, "#mesh-table tbody tr:nth-child(2) button")
    step = profile.steps[int(page.inner_text("#mesh-title").split(":")[0].removeprefix("Step "))]
    check(step.mesh_bytes, step.trip_cycles.total)
    assert step.mesh_bytes.max() == max(each.mesh_bytes.max() for each in profile.steps if each.hops)
    assert problems == []
