"""The HTML report: one file that holds its data, its scripts and plotly.js, and may load nothing else."""

import base64
import gzip
import hashlib
import html
import json
import os
from importlib import resources
from string import Template

from ipusim.profiling.profile import Profile, check_profile
from ipusim.reports.page_data import page_data
from ipusim.support.files import write_whole

# Joined in this order into one module, so each sees what those before it declare.
_SCRIPTS = (
    "words", "dom", "charts", "table", "summary", "findings", "comparison", "tree", "operators", "chips", "mesh",
    "raster", "pipeline", "step", "timeline", "roles", "memory", "liveness", "roofline", "main",
)  # fmt: skip
_NOTEBOOK_HEIGHT_PIXELS = 720


def save_report(profile: Profile, path: str | os.PathLike[str], baseline: Profile | None = None) -> None:
    """Writes a profile's page, whole or not at all. With a `baseline`, the page also shows what changed since that."""
    check_profile(profile)
    check_profile(profile if baseline is None else baseline)
    page = render_page(profile, baseline)
    with write_whole(path) as file:
        file.write(page.encode())


def render_page(profile: Profile, baseline: Profile | None = None) -> str:
    from plotly.offline import get_plotlyjs

    plotly, script = get_plotlyjs(), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    # As base64, no name from a model can end the element that holds it.
    data = json.dumps(page_data(profile, baseline), separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        script_hashes=" ".join(map(_hash_source, (plotly, script))),
        style=_asset("page.css"),
        data=base64.b64encode(gzip.compress(data.encode(), compresslevel=6, mtime=0)).decode(),
        plotly=plotly,
        script=script,
    )


def render_frame(profile: Profile) -> str:
    """The page for a notebook, in a frame that keeps their styles and scripts apart."""
    return (
        f'<iframe title="ipusim profile" sandbox="allow-scripts" width="100%" height="{_NOTEBOOK_HEIGHT_PIXELS}" '
        f'style="border: 0" srcdoc="{html.escape(render_page(profile))}"></iframe>'
    )


def _asset(name: str) -> str:
    return (resources.files("ipusim.reports") / "assets" / name).read_text(encoding="utf-8")


def _hash_source(script: str) -> str:
    """How a Content-Security-Policy names a script that may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
