"""Estimates one point of a sweep, in this process or in a Ray actor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from ipusim.deployment import Deployment
from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.inputs import checked_feeds
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.options import OPTIONS, all_options, check_not_for_training
from ipusim.profiling.fit import peak_moment
from ipusim.profiling.profile import Profile
from ipusim.sessions.compiler import Compiler
from ipusim.sessions.sources import ModelLike, OnnxSource, Source, open_source
from ipusim.support.progress import silent
from ipusim.sweeps.grid import Point
from ipusim.targets import load_target
from ipusim.training.program import Method, TrainingSource

FITS, DOES_NOT_FIT, FAILED = "fits", "does not fit", "failed"
#: What a row holds after the varied values.
COLUMNS = (
    "status",
    "cycles",
    "compute_cycles",
    "exchange_cycles",
    "sync_cycles",
    "host_cycles",
    "exact",
    "seconds",
    "latency_seconds",
    "samples_per_second",
    "flops",
    "exchange_bytes",
    "link_bytes",
    "max_tile_bytes",
    "tile_capacity",
    "total_bytes",
    "total_ipus",
    "message",
    "samples_per_second_with_host",
    "offchip_bytes",
)

Row = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """What all points share. `model` is an ONNX model that has been read, or what builds a tile graph."""

    model: OnnxModel | ModelLike
    default_dims: Mapping[str, int]
    inputs: Mapping[str, ArrayLike]
    dims: Mapping[str, int]
    gradients: Sequence[str]
    overrides: Mapping[str, object]
    options: Mapping[str, Any]
    #: With this, a point is a training step.
    method: Method | None = None

    def outcome(self, point: Point) -> Row:
        """The values of `COLUMNS`."""
        try:
            return _figures(self._profile(point))
        except Error as error:
            return without_figures(DOES_NOT_FIT if isinstance(error, DoesNotFitError) else FAILED, str(error))
        except Exception as error:  # noqa: BLE001  The other points may have taken hours.
            return without_figures(FAILED, f"{type(error).__name__}: {error}")

    def _profile(self, point: Point) -> Profile:
        def varied(kind: str) -> dict[str, Any]:
            return {setting.name: setting.value for setting in point if setting.kind == kind}

        options = {name: value for name, value in {**self.options, **varied("option")}.items() if value is not None}
        options["target"] = load_target(
            options.get("target") or load_target(),
            tiles=options.pop("tiles", None),
            overrides={**self.overrides, **varied("target")},
        )
        tables = (name for name, option in OPTIONS.items() if option.kind.entry and varied(name))
        options |= {name: {**options.get(name, {}), **varied(name)} for name in tables}
        if self.method is None:
            check_not_for_training(options)
        source: Source
        if isinstance(self.model, OnnxModel):
            every = all_options(options)
            dims = dict.fromkeys(self.default_dims, Deployment.of(every).parts)
            source = OnnxSource(self.model, every, dims, self.gradients)
            source = TrainingSource(source, self.method) if self.method else source
        else:
            source = open_source(self.model, options, self.gradients)
        feeds = checked_feeds(source.inputs, self.inputs, complete=False)
        return Compiler(source, {**self.dims, **varied("dim")}, silent).compile(feeds).profile


def without_figures(status: str, message: str) -> Row:
    return dict.fromkeys(COLUMNS) | {"status": status, "message": message}


def _figures(profile: Profile) -> Row:
    summary, memory = profile.summary(), profile.memory
    figures = summary["memory"] | summary | {f"{phase}_cycles": count for phase, count in summary["cycles"].items()}
    excess_bytes = memory.max_tile_bytes - memory.capacity_bytes
    figures |= {
        "status": FITS if memory.fits else DOES_NOT_FIT,
        "cycles": summary["cycles"]["total"],
        "total_ipus": summary["target"]["ipus"],
        "message": "" if memory.fits else f"the fullest tile is {excess_bytes:,} bytes over {peak_moment(profile)}",
    }
    return {name: figures[name] for name in COLUMNS}
