"""Reads and works a report in the browser, and a model whose names give modules."""

import re
from fractions import Fraction

import numpy as np
from onnx import TensorProto, helper, numpy_helper

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9, "%": 0.01, "": 1}
UNITS |= {prefix + unit: 1000.0**-power for power, prefix in enumerate(["", "m", "µ", "n"]) for unit in "JW"}


def drawn(page):
    is_over = "() => document.querySelector('#status:is([hidden], .bad)')"
    page.wait_for_function(is_over, polling=250)
    assert page.is_hidden("#status"), page.inner_text("#status")


def press(page, selector):
    """Playwright's own click waits for several frames, which are slow without a graphics card."""
    page.dispatch_event(selector, "click")


def rows(page, table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"#{table} tbody tr").evaluate_all(cells)


def chart(page, name, part):
    return page.locator(f"#{name}").evaluate(f"chart => chart.{part}")


def place(page, name, x, y):
    """Where a point of a chart lies in the window."""
    page.locator(f"#{name}").evaluate("chart => chart.scrollIntoView({block: 'center'})")
    box = page.locator(f"#{name} .nsewdrag").bounding_box()
    (left, right), (bottom, top) = (chart(page, name, f"layout.{axis}.range") for axis in ("xaxis", "yaxis"))
    return box["x"] + box["width"] * (x - left) / (right - left), box["y"] + box["height"] * (y - top) / (bottom - top)


def in_bytes(text):
    number, unit = text.replace(",", "").split()
    return float(number) * UNITS[unit]


def check_figures(page, summary):
    """Each figure is the JSON's, to the last digit that is shown. Returns their keys."""
    shown = page.locator("[data-key]").evaluate_all("all => all.map(each => [each.dataset.key, each.textContent])")
    for key, text in shown:
        value = summary
        for part in key.split("."):
            value = value[part]
        if isinstance(value, bool):
            assert text == ("Fits" if value else "Does not fit")
            continue
        number, decimals, unit = re.fullmatch(r"(\d+(?:\.(\d+))?) ?(.*)", text.replace(",", "")).groups("")
        assert abs(Fraction(number) - Fraction(value) / Fraction(UNITS[unit])) <= Fraction(
            1, 2 * 10 ** len(decimals)
        ), key
    return {key for key, _ in shown}


def show_view(page, name):
    """One of the views of the operators."""
    press(page, f"#operator-views button:text-is('{name}')")


def layered_model():
    """Four equal blocks, under names as PyTorch's exporter gives them. The weights' names say nothing of those."""
    nodes, weights, x = [], {}, "x"
    for layer in range(4):
        steps = [
            ("up/MatMul", [f"up{layer}"]),
            ("up/Add", [f"bias{layer}"]),
            ("Tanh", []),
            ("down/MatMul", [f"down{layer}"]),
        ]
        for step, operands in steps:
            name = f"/blocks.{layer}/{step}"
            nodes.append(helper.make_node(step.split("/")[-1], [x, *operands], [x := f"{name}_output"], name))
            weights |= {each: np.ones((16,) if step == "up/Add" else (16, 16), np.float32) for each in operands}
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 16])] for name in ("x", x))
    graph = helper.make_graph(nodes, "layers", *ends, [numpy_helper.from_array(w, name) for name, w in weights.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
