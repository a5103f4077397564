"""A sweep's page: a chart for each measure, and all points in a table."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from plotly.colors import qualitative

from ipusim.sweeps.listing import (
    best_point,
    conclusions,
    energy_unit,
    figures,
    is_generation,
    joules,
    listed,
    point_text,
    sort_keys,
    value_text,
    varied_keys,
)
from ipusim.sweeps.sheet import CROSS, GREY, RED, STAR, Line, Sheet, axis_for, escaped, save_sheet
from ipusim.sweeps.study import DOES_NOT_FIT, FAILED, FITS, Row

_BEST = "best throughput that fits"
# Red is kept for what does not fit.
_COLOURS = [colour for colour in qualitative.D3 if colour != "#D62728"]
_DASHES = ("solid", "dot", "dashdot")
_MAX_TICKS = 12


class _Measure(NamedTuple):
    name: str
    title: str
    unit: str
    of: Callable[[Row], float | None]

    limit: float | None = None


def save_page(model: str, rows: Sequence[Row], path: str | os.PathLike[str], fixed: str = "") -> None:
    """`fixed` has the flags that hold for all points."""
    headings, cells = listed(rows)
    best = best_point(rows)

    def line(row: Row, own: Sequence[str]) -> Line:
        kind, remark = ("best", f"★ {_BEST}") if row is best else (row["status"].replace(" ", "-"), row["message"])
        return Line(kind, [*own, remark], [*sort_keys(row, headings), remark])

    charts = [chart for measure in _measures(rows) if (chart := _chart(rows, measure))]
    lines = list(map(line, rows, cells))
    remarks = [f"With {fixed}."] * bool(fixed) + conclusions(rows)
    save_sheet(Sheet(f"Sweep of {model}", remarks, charts, [*headings, "Remark"], lines), path)


def _measures(rows: Sequence[Row]) -> Iterator[_Measure]:
    def time(name: str, title: str, column: str) -> _Measure:
        return _Measure(name, f"{title} (lower is better)", "milliseconds", lambda row: row[column] * 1e3)

    if generates := is_generation(rows[0]):
        yield time("first", "Time to the first token", "time_to_first_token_seconds")
    yield time("time", "Time per token" if generates else "Time for one run", "seconds")
    memory = partial(_Measure, "memory", "Memory on the fullest tile")
    capacities = {row["tile_capacity"] for row in rows} - {None}
    if len(capacities) == 1:
        yield memory("KiB", lambda row: row["max_tile_bytes"] / 1024, capacities.pop() / 1024)
    else:  # With several limits in one chart, a line would seem to cross one that is not its own.
        yield memory("% of what it has", lambda row: 100 * row["max_tile_bytes"] / row["tile_capacity"], 100)
    unit = f"{'tokens' if generates else 'samples'} a second"
    yield _Measure("throughput", "Throughput (higher is better)", unit, itemgetter("samples_per_second"))
    each = energy_unit(next((row for row in rows if row["cycles"] is not None), rows[0]))
    yield _Measure("energy", f"Energy of a {each} (lower is better)", "millijoules", lambda row: joules(row) * 1e3)
    if generates and len({row["total_ipus"] for row in rows} - {None}) > 1:
        yield _Measure("chips", "Chips", "chips in all", itemgetter("total_ipus"))


def _chart(rows: Sequence[Row], measure: _Measure) -> dict[str, Any] | None:
    """The first key is the horizontal axis, and each combination of the others is a line."""
    (key, *others), best = varied_keys(rows), best_point(rows)
    x_axis, x = _x_axis(rows, key)
    if x_axis["type"] != "category":
        rows = sorted(rows, key=x)

    def y(row: Row) -> float | None:
        return None if row["cycles"] is None else measure.of(row)

    heights = [height for row in rows if (height := y(row)) is not None]
    if not heights:
        return None

    def trace(name: str, own: Sequence[Row], **style: Any) -> dict[str, Any]:
        points = {"x": [x(row) for row in own], "y": [y(row) for row in own]}
        return {
            "name": escaped(name),
            **points,
            "hovertext": [_hover(row) for row in own],
            "hoverinfo": "text",
        } | style

    lines = defaultdict(list)
    for row in rows:
        lines[point_text(row, others)].append(row)
    traces = []
    styles = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    mode = "markers" if x_axis["type"] == "category" else "lines+markers"
    for (name, own), (dash, colour) in zip(lines.items(), styles, strict=False):
        line, marker = {"color": colour, "dash": dash}, {"size": 8, "color": colour}
        traces.append(trace(name or "estimate", own, mode=mode, line=line, marker=marker))
    if over := [row for row in rows if row["status"] == DOES_NOT_FIT and y(row) is not None]:
        traces.append(trace(DOES_NOT_FIT, over, mode="markers", marker=CROSS))
    if best and y(best) is not None:
        traces.append(trace(_BEST, [best], mode="markers", marker=STAR))
    if lost := [row for row in rows if row["cycles"] is None]:
        mark = {"symbol": "triangle-up", "size": 11, "color": GREY}
        traces.append(trace("no estimate", lost, mode="markers", marker=mark, y=[0.02] * len(lost), yaxis="y2"))
    shapes = []
    if measure.limit is not None:
        heights.append(measure.limit)
        across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": measure.limit, "y1": measure.limit}
        shapes.append(across | {"name": "what a tile has", "showlegend": True, "line": {"color": RED, "dash": "dash"}})
    layout = {"xaxis": x_axis, "yaxis": axis_for(heights, measure.unit), "shapes": shapes}
    return {"name": measure.name, "title": measure.title, "data": traces, "layout": layout}


def _x_axis(rows: Sequence[Row], key: str) -> tuple[dict[str, Any], Callable[[Row], Any]]:
    """The axis, and a row's place on it."""
    if not all(type(row[key]) in (int, float) for row in rows):
        names = list(dict.fromkeys(escaped(value_text(row[key])) for row in rows))
        axis = {"type": "category", "title": {"text": escaped(key), "standoff": 8}, "categoryarray": names}
        return axis, lambda row: escaped(value_text(row[key]))
    values = sorted({row[key] for row in rows})
    gaps = [after - before for before, after in itertools.pairwise(values)]
    is_log = values[0] > 0 and len(gaps) > 1 and max(gaps) >= 4 * min(gaps)
    title = {"text": escaped(key) + " (log scale)" * is_log, "standoff": 8}
    axis = {"type": "log" if is_log else "linear", "title": title}
    if len(values) <= _MAX_TICKS:
        axis |= {"tickvals": values, "ticktext": [value_text(value) for value in values]}
    return axis, lambda row: row[key]


def _hover(row: Row) -> str:
    lines = [point_text(row, varied_keys([row])), *(f"{name}: {text}" for name, text in figures(row).items() if text)]
    if row["status"] != FITS:
        lines.append(f"{row['status']}; the table says why" if row["status"] == FAILED else row["status"])
    return "<br>".join(map(escaped, lines))
