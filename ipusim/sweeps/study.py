"""Estimates one point of a sweep, in this process or in a Ray actor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.generation.lengths import lengths
from ipusim.generation.session import GenerationSession, decoder_trial
from ipusim.options import OPTIONS, all_options, check_not_for_training
from ipusim.profiling.fit import peak_moment
from ipusim.profiling.profile import Profile
from ipusim.runtime.home import Home
from ipusim.search.trial import Trial
from ipusim.sessions.runner import Runner
from ipusim.sessions.session import BaseSession, session_trial
from ipusim.sessions.sources import ModelLike, OnnxSource, Source, open_source
from ipusim.support.progress import silent
from ipusim.sweeps.grid import Point
from ipusim.targets import Target, load_target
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
    "energy_joules",
    "joules_per_sample",
    "average_watts",
)
#: What follows those in a sweep of generation.
GENERATION_COLUMNS = (
    "time_to_first_token_seconds",
    "time_per_token_seconds",
    "tokens_per_second",
    "parameters",
    "weight_bytes",
    "cache_bytes",
)
#: The keys of `generate`.
GENERATION_SIZES = ("context", "prompt_tokens", "batch_size", "chunk_tokens")

Row = dict[str, Any]


class Estimated(NamedTuple):
    profile: Profile
    #: Of the programs that must fit, the one that needs most.
    fullest: Profile
    summary: Callable[[], dict[str, Any]]
    trial: Callable[[], Trial]


@dataclass(frozen=True)
class Study:
    """What all points share. `model` is an ONNX model that has been read, what builds a tile graph, or a decoder."""

    model: OnnxModel | ModelLike
    default_dims: Mapping[str, int]
    inputs: Mapping[str, ArrayLike]
    dims: Mapping[str, int]
    gradients: Sequence[str]
    overrides: Mapping[str, object]
    options: Mapping[str, Any]
    #: With this, a point is a training step.
    method: Method | None = None
    #: With this, a point is generation, at these sizes unless they are varied.
    generate: Mapping[str, int | None] | None = None
    _targets: dict[str, Target] = field(default_factory=dict)

    @property
    def dimensions(self) -> list[str]:
        """The model's symbolic ones."""
        inputs = self.model.inputs.values() if isinstance(self.model, OnnxModel) else ()
        return list(dict.fromkeys(size for spec in inputs for size in spec.shape or () if isinstance(size, str)))

    @property
    def sizes(self) -> tuple[str, ...]:
        """What a decoder has instead."""
        return () if self.generate is None else GENERATION_SIZES

    def outcome(self, point: Point) -> Row:
        """The values of the columns."""
        try:
            found = self.estimated(point)
        except Error as error:
            return self.failure(str(error)) | {"status": DOES_NOT_FIT if isinstance(error, DoesNotFitError) else FAILED}
        except Exception as error:  # noqa: BLE001  The other points may have taken hours.
            return self.failure(f"{type(error).__name__}: {error}")
        row = _figures(found.profile, found.fullest)
        if self.generate is None:
            return row
        summary = found.summary()
        return row | {name: summary[name] for name in GENERATION_COLUMNS}

    def failure(self, message: str) -> Row:
        return dict.fromkeys(COLUMNS) | {"status": FAILED, "message": message}

    def estimated(self, point: Point) -> Estimated:
        return self._run(point) if self.generate is None else self._generation(point)

    def keywords(self, point: Point) -> dict[str, Any]:
        """Those of the point's session."""
        keywords = self._options(point)
        if self.generate is not None:
            sizes = {**self.generate, **_varied(point, "generate")}
            keywords["context"] = lengths(sizes.get("context"), sizes.get("prompt_tokens"))[0]
            return keywords | {name: sizes[name] for name in ("batch_size", "chunk_tokens") if sizes.get(name)}
        others = {"dims": {**self.dims, **_varied(point, "dim")}, "gradients": self.gradients}
        return keywords | {name: value for name, value in others.items() if value}

    def _options(self, point: Point) -> dict[str, Any]:
        varied = partial(_varied, point)
        options = {name: value for name, value in {**self.options, **varied("option")}.items() if value is not None}
        if overrides := {**self.overrides, **varied("target")}:
            options["target"] = load_target(
                options.get("target") or load_target(), tiles=options.pop("tiles", None), overrides=overrides
            )
        tables = (name for name, option in OPTIONS.items() if option.kind.entry and varied(name))
        return options | {name: {**options.get(name, {}), **varied(name)} for name in tables}

    def _with_target(self, options: dict[str, Any]) -> dict[str, Any]:
        """Points with equal targets get the same one, since caches of plans tell targets apart by identity."""
        target = load_target(options.get("target") or load_target(), tiles=options.pop("tiles", None))
        return options | {"target": self._targets.setdefault(repr(target), target)}

    def _generation(self, point: Point) -> Estimated:
        """The cycles are those of one step of decoding, and the memory is that of the fuller program."""
        assert isinstance(self.model, str)
        sizes = {**(self.generate or {}), **_varied(point, "generate")}
        session = GenerationSession(self.model, **self._with_target(self.keywords(point)))
        estimate = session.estimate(lengths(sizes.get("context"), sizes.get("prompt_tokens"))[1])
        return Estimated(estimate.decode, estimate.fuller, estimate.summary, lambda: decoder_trial(session))

    def _run(self, point: Point) -> Estimated:
        options = self._with_target(self._options(point))
        if self.method is None:
            check_not_for_training(options)
        source: Source
        if isinstance(self.model, OnnxModel):
            source = OnnxSource(self.model, all_options(options), self.default_dims, self.gradients)
            source = TrainingSource(source, self.method) if self.method else source
        else:
            source = open_source(self.model, options, self.gradients)
        runner = Runner(
            source, Home("local", None, None), {**self.dims, **_varied(point, "dim")}, silent, allow_oom=True
        )
        session = BaseSession(source, runner)
        profile = session.estimate(self.inputs)
        return Estimated(profile, profile, profile.summary, lambda: session_trial(session, self.inputs))


def _varied(point: Point, kind: str) -> dict[str, Any]:
    return {setting.name: setting.value for setting in point if setting.kind == kind}


def _figures(profile: Profile, fullest: Profile) -> Row:
    summary, memory = profile.summary(), fullest.memory
    figures = (summary if fullest is profile else fullest.summary())["memory"] | summary
    figures |= {f"{phase}_cycles": count for phase, count in summary["cycles"].items()}
    excess_bytes = memory.max_tile_bytes - memory.capacity_bytes
    figures |= {
        "status": FITS if memory.fits else DOES_NOT_FIT,
        "cycles": summary["cycles"]["total"],
        "total_ipus": summary["target"]["ipus"],
        "message": "" if memory.fits else f"the fullest tile is {excess_bytes:,} bytes over {peak_moment(fullest)}",
    }
    return {name: figures[name] for name in COLUMNS}
