import pytest

import ipusim
from ipusim.sweeps.page import save_page
from support.browser import chromium, open_page
from support.decoders import FOLDER, session

MODEL, SIZES = FOLDER / "gpt2" / "config.json", {"context": 32, "prompt_tokens": 8}


@pytest.fixture(scope="module")
def estimate():
    return session(MODEL, context=32, precision="float16", tiles=1).estimate(8)


@pytest.fixture(scope="module")
def rows(estimate):
    """The tiles of the first point hold decoding, but not prefill."""
    grid = {"tile_memory_bytes": [estimate.decode.memory.max_tile_bytes + 1000, 600_000], "ipus": [1, 0]}
    return ipusim.sweep(MODEL, grid, generate=SIZES, tiles=1)


def test_a_point_fits_if_both_programs_do(rows, estimate):
    assert [row["status"] for row in rows] == ["does not fit", "failed", "fits", "failed"]
    assert all(list(row) == list(rows[0]) for row in rows)
    assert rows[2]["max_tile_bytes"] == estimate.prefill.memory.max_tile_bytes
    assert rows[2]["cycles"] == estimate.decode.cycles.total
    assert rows[2]["time_to_first_token_seconds"] == estimate.summary()["time_to_first_token_seconds"]


@pytest.mark.thorough
def test_the_pages_of_a_sweep_and_of_a_program(rows, estimate, tmp_path):
    save_page("gpt2", rows, tmp_path / "sweep.html")
    ipusim.save_report(estimate.prefill, tmp_path / "prefill.html")
    with chromium() as browser:
        page, problems = open_page(browser, tmp_path / "sweep.html")
        page.wait_for_selector("#throughput .legendtext")
        for name, column, scale in (
            ("first", "time_to_first_token_seconds", 1e3),
            ("time", "time_per_token_seconds", 1e3),
            ("throughput", "tokens_per_second", 1),
        ):
            drawn = page.evaluate(f"document.getElementById('{name}').data[0].y")
            assert drawn == pytest.approx([row[column] * scale for row in rows[::2]])
        report, others = open_page(browser, tmp_path / "prefill.html")
        report.wait_for_selector("#cards .card")
        assert "prefill" in report.inner_text("#program").lower()
        assert "context = 32 · batch_size = 1" in report.inner_text("#machine")
    assert problems == others == []


@pytest.mark.thorough
def test_rows_from_ray_are_the_local_ones():
    keywords = {"grid": {"prompt_tokens": [2, 9], "batch_size": [2]}, "generate": {}, "tiles": 2}
    rows = ipusim.sweep(MODEL, **keywords)
    assert rows[0]["cache_bytes"] * (9 + 20) == rows[1]["cache_bytes"] * (2 + 20)
    assert ipusim.sweep(MODEL, backend="ray", actors=1, **keywords) == rows


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"generate": {"tokens": 4}}, "generate has no key tokens"),
        ({"generate": {"context": "4"}}, "context must be a whole number"),
        ({"generate": True}, "generate must be a mapping"),
        ({"grid": {"contex": [4]}}, "did you mean context"),
        ({"dims": {"batch": 4}}, "takes no inputs, dims"),
        ({"optimizer": ipusim.SGD()}, "or optimizer"),
        ({"model": FOLDER}, "has no config.json"),
        ({"model": print}, "a decoder is named by"),
    ],
)
def test_what_would_fail_every_point_is_refused(given, cause):
    with pytest.raises(ipusim.Error, match=cause):
        ipusim.sweep(**{"model": MODEL, "grid": {"tiles": [1]}, "generate": SIZES} | given)
