"""The report in a real browser. Loading a page takes seconds, so most tests share one."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli import main
from ipusim.profiling.comparison import comparison
from ipusim.profiling.findings import findings
from ipusim.reports import tile_arrays
from support.browser import open_page
from support.pages import chart, check_figures, drawn, in_bytes, place, press, rows, show_view

NAMES = ["</script><img src=x onerror=alert(1)>", "[red]", "=1+1", "<b>%{x}&amp;$data</b>", "last"]
MODEL = """<ir_version: 9, opset_import: ["": 18]>
g (float[batch, 64] x, float[64, 96] v, float[96, 64] w) => (float[batch] y) <int64[1] axes = {1}> {
    a = MatMul(x, v)  b = Softmax(a)  c = MatMul(b, w)  d = Tanh(c)  y = ReduceSum<keepdims=0>(d, axes)
}"""
COLOURS = {"2f6fb3": "compute", "ee9b3a": "exchange", "6b7280": "sync", "eceef1": "waiting", "a23b97": "link"}


@pytest.fixture(scope="module")
def profiles():
    """Before and after. The second does not fit, though some of its tiles do."""
    model = onnx.parser.parse_model(MODEL)
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("<i>engine", 2))
    before, after = (ipusim.estimate(model, tiles=7, dims={"batch": batch}, idioms=False) for batch in (4, 50))
    memory = dataclasses.replace(after.memory, capacity_bytes=after.memory.max_tile_bytes - 1)
    return before, dataclasses.replace(after, memory=memory, model=NAMES[0])


@pytest.fixture
def profile(profiles):
    return profiles[1]


@pytest.fixture(scope="module")
def opened(browser, profiles, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    ipusim.save_report(profiles[1], path, baseline=profiles[0])
    page, problems = open_page(browser, path)
    drawn(page)
    show_view(page, "Operators")
    return page, problems


@pytest.fixture
def page(opened):
    page, problems = opened
    yield page
    found, problems[:] = problems[:], []
    assert found == []


def painted(page, points):
    """The names of the timeline's colours at pairs of a cycle and a place on the tile axis."""
    read = """async (chart, points) => {
        const { source, x: left, y: top, sizex, sizey } = chart.layout.images[0];
        const image = Object.assign(new Image(), { src: source });
        await image.decode();
        const context = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
        context.drawImage(image, 0, 0);
        const [dx, dy] = [sizex / image.width, sizey / image.height];
        const pixels = new DataView(context.getImageData(0, 0, image.width, image.height).data.buffer);
        const offset = ([x, y]) => 4 * (Math.floor((y - top) / dy) * image.width + Math.floor((x - left) / dx));
        return JSON.parse(points).map((point) => pixels.getUint32(offset(point)).toString(16).slice(0, 6)).join();
    }"""
    return [COLOURS.get(code) for code in page.locator("#timeline-chart").evaluate(read, json.dumps(points)).split(",")]


def test_the_figures_are_those_of_the_json(page, profile):
    summary = profile.summary()
    keys = check_figures(page, summary)
    assert {f"cycles.{phase}" for phase in summary["cycles"]} | {"latency_seconds", "memory.fits"} <= keys
    assert f"{summary['flops'] / summary['seconds'] / profile.chip.peak_flops_per_second:.0%}" in page.inner_text(
        "#cards"
    )
    listed = sorted(row[:3] for row in rows(page, "operator-table"))
    assert listed == sorted([op["name"], op["type"], f"{op['cycles']:,}"] for op in summary["ops"])


def test_the_findings_are_listed_in_order(page, profile):
    found = findings(profile)
    assert found[0].kind == "does-not-fit"
    assert page.locator("#finding-list h3").all_text_contents() == [finding.title for finding in found]


def check_timeline(page, profile):
    """The middle of each phase of each tile has its colour. Returns the colours that were seen."""
    tiles, three_pixels, expected = profile.chip.tiles, profile.cycles.total / 300, {}
    middles = chart(page, "timeline-chart", "layout.yaxis.tickvals") or [(tiles - 1) / 2]
    for number, start, trips, _ in profile.events():
        step = profile.steps[number]
        compute, exchange, sync = step.trip_cycles
        places = [middles[chip] - (tiles - 1) / 2 + tile for chip in step.chips for tile in range(tiles)]
        names = "sync", "link" if step.link_bytes else "exchange", "waiting", "compute", "waiting"
        for y, receiving, computing in zip(places, step.exchange_cycles, step.compute_cycles, strict=True):
            lengths = trips * np.array([sync, receiving, exchange - receiving, computing, compute - computing])
            for name, length, end in zip(names, lengths, start + np.cumsum(lengths), strict=True):
                if length > three_pixels:
                    expected[float(end - length / 2), y] = name
    assert painted(page, list(map(list, expected))) == list(expected.values())
    return set(expected.values())


def test_the_timeline_colours_each_tile_by_its_phase(page, profile):
    press(page, "#zoom-all")
    assert check_timeline(page, profile) == {"sync", "exchange", "compute", "waiting"}


def test_dragging_zooms_and_a_click_picks_the_step_there(page, profile):
    press(page, "#zoom-all")
    number, start, _, _ = [event for event in profile.events() if profile.steps[event.step].name == "matmul"][-1]
    step = profile.steps[number]
    end = start + step.trip_cycles.total
    page.mouse.move(*place(page, "timeline-chart", start, 3))
    page.mouse.down()
    page.mouse.move(*place(page, "timeline-chart", end, 3), steps=2)
    page.mouse.up()
    page.wait_for_function("() => document.getElementById('timeline-chart').layout.images[0].x > 0")
    assert chart(page, "timeline-chart", "layout.xaxis.range") == pytest.approx([start, end], abs=end / 300)
    assert painted(page, [[start + step.sync_cycles / 2, 0]]) == ["sync"]

    press(page, "#operator-table td button:text-is('last')")
    press(page, "#zoom-all")
    assert chart(page, "timeline-chart", "layout.xaxis.range") == [0, profile.cycles.total]
    assert "last (ReduceSum)" in page.inner_text("#step-facts")
    page.mouse.click(*place(page, "timeline-chart", (start + end) / 2, 3))
    page.wait_for_selector(f"#step-title:has-text('Step {number}: matmul')")
    for fact in (profile.operators[step.operator].name, step.split, f"{step.trip_cycles.total:,} ="):
        assert fact in page.inner_text("#step-facts")
    assert chart(page, "balance-chart", "data[0].y")[:-1] == sorted(step.compute_cycles, reverse=True)


def test_operators_sort_and_are_searched_and_lead_to_their_step(page, profile):
    cycles = {op["name"]: op["cycles"] for op in profile.summary()["ops"]}

    def names():
        return [row[0] for row in rows(page, "operator-table")]

    assert names() == sorted(cycles, key=cycles.get, reverse=True)
    press(page, "#operator-table th button:text-is('Cycles')")
    assert names() == sorted(cycles, key=cycles.get)
    press(page, "#operator-table th button:text-is('Type')")
    types = [row[1] for row in rows(page, "operator-table")]
    assert types == sorted(types)
    for wanted, found in (("matmul", {NAMES[0], NAMES[2]}), ("absent", set()), ("[red", {"[red]"})):
        page.fill("#operator-search", wanted)
        assert set(names()) == found
    press(page, "#operator-table td button")
    assert "[red] (Softmax)" in page.inner_text("#step-facts")
    left, right = chart(page, "timeline-chart", "layout.xaxis.range")
    assert right - left < profile.cycles.total
    page.fill("#operator-search", "")


def test_the_memory_chart_and_the_map_show_each_tiles_peak(page, profile):
    peaks, capacity = profile.memory.peak_bytes, profile.memory.capacity_bytes
    layers = chart(page, "memory-chart", "data")
    np.testing.assert_array_equal(1024 * np.sum([layer["y"] for layer in layers], axis=0), peaks)
    assert chart(page, "memory-chart", "layout.shapes[0].y0") == capacity / 1024
    within, beyond = (np.array(each["z"], float).ravel()[: len(peaks)] for each in chart(page, "memory-map", "data"))
    np.testing.assert_allclose(np.where(peaks > capacity, beyond, within), 100 * peaks / capacity)
    assert 0 < (peaks > capacity).sum() == np.isfinite(beyond).sum() < len(peaks)


def test_liveness_lists_what_is_live_at_the_peak_and_at_a_step_that_is_clicked(page, profile):
    memory = profile.memory
    held = [step.live_bytes[memory.fullest_tile] + memory.code_bytes[memory.fullest_tile] for step in profile.steps]
    layers = chart(page, "liveness-chart", "data")
    np.testing.assert_array_equal(1024 * np.sum([layer["y"] for layer in layers], axis=0), held)
    assert [row[0] for row in rows(page, "live-table")] == [item.name for item in memory.fullest_tensors]

    step = len(profile.steps) - 2
    page.mouse.click(*place(page, "liveness-chart", step, held[step] / 2048))
    page.wait_for_selector(f"#live-title:has-text('Live in step {step} ')")
    sizes = [in_bytes(row[2]) for row in rows(page, "live-table")]
    assert sum(sizes) == pytest.approx(held[step], abs=0.05 * 2**10 * len(sizes))
    press(page, "#live-peak")
    assert page.inner_text("#live-title").startswith("Live at the peak")


def test_operators_lie_under_the_roof(page, profile):
    *groups, roof = chart(page, "roofline-chart", "data")
    assert roof["y"][-1] == profile.chip.peak_flops_per_second
    dots = [dot for group in groups for dot in zip(group["x"], group["y"], strict=True)]
    assert len(dots) >= 2
    assert all(rate < np.interp(intensity, roof["x"], roof["y"]) for intensity, rate in dots)


def test_the_comparison_is_that_of_the_json(page, profiles):
    expected = comparison(*profiles)
    assert rows(page, "changes-table") == [
        [op["name"], op["type"], f"{op['before_cycles']:,}", f"{op['after_cycles']:,}", f"{op['change_cycles']:+,}"]
        for op in expected["ops"]
    ]
    totals = rows(page, "compared-totals")
    assert totals[0][:3] == ["Cycles", *(f"{expected[run]['cycles']['total']:,}" for run in ("before", "after"))]
    assert totals[-1][:3] == ["Fits", "yes", "no"]


def test_an_idiom_is_found_by_any_node_that_was_joined_in_it(browser, tmp_path):
    model = onnx.parser.parse_model(MODEL)
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name
    ipusim.save_report(ipusim.estimate(model, tiles=7, dims={"batch": 4}), tmp_path / "report.html")
    page, problems = open_page(browser, tmp_path / "report.html")
    drawn(page)
    show_view(page, "Operators")
    page.fill("#operator-search", NAMES[1])
    assert [row[:2] for row in rows(page, "operator-table")] == [[NAMES[2], "Attention (joined)"]]
    assert page.get_attribute("#operator-table td span[title]", "title") == ", ".join(NAMES[:3])
    assert problems == []


def test_names_stay_text_in_the_page_and_in_its_charts(page, profile):
    assert page.inner_text("#model") == NAMES[0]
    assert page.locator("img").count() == 0
    hover = "(chart, point) => Plotly.Fx.hover(chart, [point])"
    groups = chart(page, "roofline-chart", "data")
    products = next(number for number, group in enumerate(groups) if group["name"] == "MatMul")
    for point, number in enumerate(groups[products]["customdata"]):
        page.locator("#roofline-chart").evaluate(hover, {"curveNumber": products, "pointNumber": point})
        page.locator(
            "#roofline-chart .hovertext", has_text=profile.operators[profile.steps[number].operator].name
        ).wait_for()
    for number, step in enumerate(profile.steps):
        page.locator("#liveness-chart").evaluate("(chart, xval) => Plotly.Fx.hover(chart, {xval})", number)
        page.locator("#liveness-chart .hoverlayer", has_text=profile.operators[step.operator].name).wait_for()
    press(page, f"#operator-table td button:has-text('{NAMES[0]}')")
    assert NAMES[0] in page.locator("#timeline-chart .annotation-text").all_text_contents()


def test_the_page_forbids_the_network(page):
    policy = page.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
    sources = {source for rule in policy.split(";") for source in rule.split()[1:] if "sha256" not in source}
    assert policy.startswith("default-src 'none';")
    assert sources == {"'none'", "'unsafe-inline'", "data:", "blob:"}


def test_a_pipeline_of_replicas_has_its_chips_links_and_a_band_for_each_chip(browser, tmp_path):
    command = "train example:mlp --estimate --ipus 2 --micro-batches 2 --replicas 2 --tiles 16 --dim batch=32"
    assert main([*command.split(), "--profile", str(tmp_path / "p"), "--report", str(tmp_path / "chips.html")]) == 0
    profile = ipusim.load_profile(tmp_path / "p")
    summary = profile.summary()
    page, problems = open_page(browser, tmp_path / "chips.html")
    drawn(page)
    assert {"seconds", "latency_seconds", "samples_per_second", "bubble_share"} <= check_figures(page, summary)
    bubbles = [f"{summary['cycles']['total'] - chip['busy_cycles']:,} cycles" for chip in summary["chips"]]
    assert [row[6] for row in rows(page, "chip-table")] == bubbles
    links = {row[0]: in_bytes(row[2]) for row in rows(page, "link-table")}
    assert {"chip 0 to chip 1", "chip 1 to chip 0", "chip 0 to its replicas"} <= set(links)
    assert sum(links.values()) == pytest.approx(summary["link_bytes"], abs=0.05 * 2**20 * len(links))
    for _, one, both, *_ in rows(page, "link-table"):
        assert 2 * in_bytes(one) == pytest.approx(in_bytes(both), rel=0.05)
    assert {"link", "exchange", "compute"} <= check_timeline(page, profile)

    own = [event for event in profile.events() if event.micro_batch == 1 and profile.steps[event.step].chips == (1,)]
    number, start, _, _ = max(own, key=lambda event: profile.steps[event.step].trip_cycles.total)
    band = chart(page, "timeline-chart", "layout.yaxis.tickvals[1]")
    page.mouse.click(*place(page, "timeline-chart", start + profile.steps[number].trip_cycles.total / 2, band))
    page.wait_for_selector(f"#step-title:has-text('Step {number}:')")
    assert re.search(r"Where\s+chip 1\s+Micro-batch\s+1", page.inner_text("#step-facts"))
    assert problems == []
    page.close()


def test_a_system_shows_its_offchip_memory_io_tiles_and_wires(browser, tmp_path):
    profile = ipusim.estimate("example:mlp", tiles=8, io_tiles=2, offload="weights", tensor_parallel=2)
    ipusim.save_report(profile, tmp_path / "report.html")
    page, problems = open_page(browser, tmp_path / "report.html")
    drawn(page)
    check_figures(page, profile.summary())
    assert "(2 for I/O), in tensor-parallel groups of 2" in page.inner_text("#machine")
    assert page.is_visible('[data-key="memory.offchip_bytes"]')
    assert "Off-chip memory holds" in page.inner_text("#memory-verdict")
    assert "The busiest wire leads from IPU 0 to IPU 1" in page.inner_text("#links-caption")
    assert "chip 0 to its tensor-parallel peers" in page.inner_text("#link-table")
    assert "The run waits for off-chip memory" in page.inner_text("#finding-list")
    fetch = next(event for event in profile.events() if profile.steps[event.step].is_background)
    middle = fetch.start_cycle + profile.steps[fetch.step].trip_cycles.total / 2
    assert painted(page, [(middle, 7), (middle, 0)]) == ["link", "waiting"]
    assert problems == []


def test_a_profile_of_version_1_shows_itself_in_a_notebook_and_says_that_it_is_binned(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(tile_arrays, "_MAX_FIGURES", 1)
    profile = ipusim.load_profile(Path(__file__).parents[1] / "data" / "logsumexp_v1.profile")
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{profile._repr_html_()}", encoding="utf-8")
    page, problems = open_page(browser, tmp_path / "notebook.html")
    frame = page.frames[1]
    drawn(frame)
    assert "cycles.total" in check_figures(frame, profile.summary())
    assert "so there is no line" in frame.inner_text("#roofline-remarks")
    assert "each 4 neighbouring tiles" in frame.inner_text("#timeline-remarks")
    assert problems == []
    page.close()


def test_a_note_on_the_model_is_shown_as_text(page):
    assert "are ignored: <i>engine of MatMul." in page.inner_text("#notes")
