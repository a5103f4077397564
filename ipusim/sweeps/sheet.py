"""Charts above a table to sort, as one HTML file that holds the library which draws them."""

import html
import json
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from plotly.offline import get_plotlyjs

from ipusim.profiling.words import printable
from ipusim.support.files import write_whole

RED, GREY = "#c62828", "#666666"
#: The markers of the best point, and of those that do not fit.
STAR = {"symbol": "star", "size": 17, "color": "#f5c400", "line": {"color": "black", "width": 1}}
CROSS = {"symbol": "x-thin", "size": 12, "line": {"color": RED, "width": 2.5}}
# Values that span more than this factor get a logarithmic axis.
_LINEAR_SPAN = 30


class Line(NamedTuple):
    """A row of the table. Its kind is a class of the style sheet, and its keys are what the cells are sorted by."""

    kind: str
    cells: Sequence[str]
    keys: Sequence[float | str | None]


class Sheet(NamedTuple):
    title: str
    conclusions: Sequence[str]
    #: Each has a `name` and a `title`, and plotly's `data` and `layout`.
    charts: Sequence[Mapping[str, Any]]
    headings: Sequence[str]
    lines: Sequence[Line]
    #: To be copied into a shell.
    command: str = ""


def save_sheet(sheet: Sheet, path: str | os.PathLike[str]) -> None:
    def row(line: Line) -> str:
        return (
            f'<tr class="{line.kind}" data-keys="{html.escape(json.dumps(line.keys))}">{_tags("td", line.cells)}</tr>'
        )

    page = Template(resources.files(__package__).joinpath("sheet.html").read_text(encoding="utf-8")).substitute(
        title=escaped(sheet.title),
        conclusions=_tags("li", sheet.conclusions),
        command=_tags("pre", [sheet.command] * bool(sheet.command)),
        headings="".join(f"<th><button>{escaped(heading)}</button></th>" for heading in sheet.headings),
        body="\n".join(map(row, sheet.lines)),
        # Nothing in a script may look like a tag.
        charts=json.dumps(sheet.charts).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )
    with write_whole(path) as file:
        file.write(page.encode())


def axis_for(values: Sequence[float], unit: str) -> dict[str, Any]:
    """From zero or, if the values span a wide range, logarithmic."""
    is_log = min(values) > 0 and max(values) > _LINEAR_SPAN * min(values)
    return {
        "type": "log" if is_log else "linear",
        "title": {"text": unit + " (log scale)" * is_log, "standoff": 8},
        "rangemode": "tozero",
        "tickformat": ",~r",
        **({"dtick": "D2" if max(values) < 1e4 * min(values) else 1} if is_log else {}),
    }


def escaped(text: str) -> str:
    """For an element's content, and for plotly, which obeys some tags in its labels."""
    return html.escape(printable(text.replace("\n", " ")), quote=False)


def _tags(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escaped(text)}</{tag}>" for text in texts)
