"""The results of `tune` as people read them: a table, and a plot of throughput against latency."""

from collections.abc import Sequence
from typing import Any

from ipusim.profiling.words import metric, size
from ipusim.sweeps.sheet import CROSS, GREY, RED, STAR, Line, Sheet, axis_for, escaped, save_sheet
from ipusim.tuning.tuner import Tuned, Tuner

_BLUE = "#1f77b4"


def headings(tuner: Tuner) -> list[str]:
    return ["Configuration", f"{tuner.unit.capitalize()}/s", "Latency", "J/" + tuner.unit[:-1], "Chips", "Fullest tile"]


def cells(tuned: Tuned) -> list[str]:
    throughput = f"{tuned.throughput:,.{0 if tuned.throughput >= 100 else 2}f}"
    figures = throughput, metric(tuned.latency_seconds, "s"), metric(tuned.joules, "J")
    return [tuned.flags or "as given", *figures, f"{tuned.total_ipus:,}", size(tuned.max_tile_bytes)]


def conclusion(tuner: Tuner) -> str:
    return f"{len(tuner.trials):,} of {len(tuner.search.space):,} configurations were estimated."


def cautions(best: Tuned) -> list[str]:
    """The search goes by the chips' own time."""
    summary = best.summary.get("decode", best.summary)
    if not best.throughput or summary["cycles"]["host"] <= summary["cycles"]["total"]:
        return []
    seconds = metric(summary["cycles"]["host"] / summary["target"]["clock_hz"], "s")
    run = metric(summary["seconds"], "s")
    return [f"The figures leave out the host's transfers. For the best they take {seconds}, and its run {run}."]


def save_page(model: str, tuner: Tuner, found: Sequence[Tuned], command: str, path: str) -> None:
    """The page also has the estimates that do not fit or are too slow."""
    others = [
        trial.result for trial in tuner.trials if trial.result and not any(trial.result is each for each in found)
    ]
    slow, over = ([each for each in others if bool(each.overflow) == is_over] for is_over in (False, True))
    lines = [
        _line(found[0], "best", "★ best"),
        *(_line(each, "fits", "") for each in found[1:]),
        *(_line(each, "failed", "over the bound on latency") for each in slow),
        *(_line(each, "does-not-fit", each.overflow) for each in over),
    ]
    chart = _chart(tuner, found, slow, over)
    conclusions = [*cautions(found[0]), f"{conclusion(tuner)} The best{'' if tuner.is_complete else ' so far'}:"]
    save_sheet(Sheet(f"Tuning of {model}", conclusions, [chart], [*headings(tuner), "Remark"], lines, command), path)


def _line(tuned: Tuned, kind: str, remark: str) -> Line:
    figures = tuned.throughput, tuned.latency_seconds, tuned.joules, tuned.total_ipus, tuned.max_tile_bytes
    return Line(kind, [*cells(tuned), remark], (tuned.flags, *figures, remark))


def _chart(tuner: Tuner, found: Sequence[Tuned], slow: Sequence[Tuned], over: Sequence[Tuned]) -> dict[str, Any]:
    def trace(name: str, points: Sequence[Tuned], **style: Any) -> dict[str, Any]:
        texts = (map("{}: {}".format, headings(tuner), cells(each)) for each in points)
        return {
            "name": name,
            "x": [each.latency_seconds * 1e3 for each in points],
            "y": [each.throughput for each in points],
            "hovertext": ["<br>".join(map(escaped, lines)) for lines in texts],
            "hoverinfo": "text",
            "mode": "markers",
        } | style

    traces = [
        trace("unbeaten", _unbeaten(found), mode="lines", line={"color": _BLUE, "shape": "hv", "width": 1}),
        trace("fits", found, marker={"size": 9, "color": _BLUE}),
        trace("too slow", slow, marker={"size": 9, "color": GREY}),
        trace("does not fit", over, marker=CROSS),
        trace("best", found[:1], marker=STAR),
    ]
    bounds = [tuner.most_seconds * 1e3] if tuner.most_seconds else []
    upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": RED, "dash": "dash"}}
    layout = {
        "xaxis": axis_for([x for each in traces for x in each["x"]], "latency in milliseconds"),
        "yaxis": axis_for([y for each in traces for y in each["y"]], f"{tuner.unit} a second"),
        "shapes": [upright | {"x0": x, "x1": x, "name": "bound", "showlegend": True} for x in bounds if slow],
    }
    data = [each for each in traces if each["x"]]
    return {"name": "tuning", "title": "Throughput against latency", "data": data, "layout": layout}


def _unbeaten(found: Sequence[Tuned]) -> list[Tuned]:
    """Those with more throughput than all that are quicker."""
    unbeaten: list[Tuned] = []
    for each in sorted(found, key=lambda each: (each.latency_seconds, -each.throughput)):
        if not unbeaten or each.throughput > unbeaten[-1].throughput:
            unbeaten.append(each)
    return unbeaten
