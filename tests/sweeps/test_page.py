import onnx
import pytest

import ipusim
from ipusim.sweeps.page import save_page
from support.browser import chromium, open_page

NAME = "</script><img src=x onerror=alert(1)><b>$title"


def test_the_page_draws_the_rows_offline_and_names_stay_text(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[n, 64] x) => (float[n, 64] y) { y = Exp(x) }'
    )
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    rows = ipusim.sweep(model, {NAME: [10_000, 1, 100], "precision": ["float32", NAME]}, tiles=2)
    over, small, middle = rows[::2]
    best = max(small, middle, key=lambda row: row["samples_per_second"])
    assert over["samples_per_second"] > best["samples_per_second"]
    save_page(NAME, rows, tmp_path / "sweep.html")
    with chromium() as browser:
        page, problems = open_page(browser, tmp_path / "sweep.html")
        page.wait_for_selector("#memory .legendtext")
        time, memory = (
            {trace["name"]: trace for trace in page.evaluate(f"document.getElementById('{name}').data")}
            for name in ("time", "memory")
        )
        assert time["precision=float32"]["x"] == [1, 100, 10_000]
        assert time["precision=float32"]["y"] == pytest.approx([row["seconds"] * 1e3 for row in (small, middle, over)])
        assert memory["does not fit"]["y"] == [over["max_tile_bytes"] / 1024]
        assert page.evaluate("document.getElementById('memory').layout.shapes[0].y0") == 624
        assert time["no estimate"]["x"] == [1, 100, 10_000]
        assert page.inner_text("h1") == f"Sweep of {NAME}"
        assert page.text_content("#time .xtitle").startswith(NAME)
        assert f"precision={NAME}" in page.locator("#time .legendtext").all_text_contents()
        cells = page.locator("tbody tr:first-child td").all_inner_texts()
        assert cells[:4] == ["10000", "float32", "does not fit", f"{over['cycles']:,}"]
        assert NAME in cells[-1]
        page.locator("#time .point").first.hover(force=True)
        assert f"{NAME}=1, precision=float32" in page.text_content("#time .hovertext")
        assert time["best throughput that fits"]["y"] == [pytest.approx(best["seconds"] * 1e3)]
        assert page.locator("tr.best td").all_inner_texts()[:2] == [str(best[NAME]), "float32"]
        lost = [""] * 3
        for order in ((small, middle, over), (over, middle, small)):
            page.dispatch_event("th button:text-is('Cycles')", "click")
            assert page.locator("td:nth-child(4)").all_inner_texts() == [f"{row['cycles']:,}" for row in order] + lost
        assert page.locator("img").count() == 0
    assert problems == []
