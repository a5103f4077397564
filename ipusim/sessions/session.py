"""Sessions and estimates: the path from a model to outputs and a profile."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.inputs import Input, checked_feeds
from ipusim.frontend.onnx.load import Model
from ipusim.ir.printer import graph_lines
from ipusim.layout.cuts import Cut
from ipusim.numerics.findings import Numerics
from ipusim.numerics.search import examine
from ipusim.options import Options, check_not_for_training, given_options
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile, Suggestion
from ipusim.profiling.words import printable
from ipusim.runtime.home import Home
from ipusim.search.trial import Trial
from ipusim.sessions.carrying import Carrier
from ipusim.sessions.compiler import Compiled, Compiler, trial_of
from ipusim.sessions.runner import Runner
from ipusim.sessions.sizing import Sizer
from ipusim.sessions.sources import ModelLike, OnnxSource, Source, open_source
from ipusim.sessions.subject import ModelSubject
from ipusim.sessions.turns import in_turn
from ipusim.support.arguments import check_types, distinct_names
from ipusim.support.progress import Progress, silent


class BaseSession:
    """What sessions that run and sessions that train have in common. Threads may share one, and take turns."""

    def __init__(self, source: Source, runner: Runner) -> None:
        self._source, self._runner = source, runner
        self._turns, self._carrier = runner.turns, Carrier(source, runner)
        self._sizer = Sizer(runner, self._carrier)

    @property
    def inputs(self) -> Mapping[str, Input]:
        """The type and shape of each input."""
        return self._source.inputs

    @property
    def profile(self) -> Profile:
        """The profile of the last run, also if that was refused for not fitting. Each thread gets its own run's."""
        if self._runner.profile is None:
            raise Error("there is no profile before the first run; the method estimate gives one without running")
        return self._runner.profile

    @in_turn
    def estimate(self, inputs: Mapping[str, ArrayLike] | None = None) -> Profile:
        """The profile that a run would have. Inputs are needed only where they decide a shape."""
        return self._compiled(inputs).profile

    @in_turn
    def advice(self, inputs: Mapping[str, ArrayLike] | None = None) -> tuple[Suggestion, ...]:
        """Changes with which the model fits or, if it does already, is faster. It was estimated again with each."""
        return self._runner.compiler.advice(self._compiled(inputs))

    @in_turn
    def remedies(self, inputs: Mapping[str, ArrayLike] | None = None) -> tuple[Suggestion, ...]:
        """The `advice` for a model that does not fit, and otherwise nothing."""
        compiled = self._compiled(inputs)
        return () if compiled.profile.memory.fits else self._runner.compiler.advice(compiled)

    @in_turn
    def operator_graph(self, inputs: Mapping[str, ArrayLike] | None = None) -> list[str]:
        """The operator graph after the passes, with a line for each op. It is for people, and its form may change."""
        return operator_lines(self._compiled(inputs))

    @in_turn
    def state(self) -> dict[str, Array]:
        """Copies of what the option `state` keeps on the tiles, by the inputs' names. Before a run there is none."""
        return self._carrier.read()

    def _compiled(self, inputs: Mapping[str, ArrayLike] | None) -> Compiled:
        return self._sizer.compile(checked_feeds(self.inputs, inputs, complete=False))

    @in_turn
    def close(self) -> None:
        """Frees the tiles, and stops a Ray that the session started. A later run loads it all again."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session(BaseSession):
    """A model on simulated tiles. It compiles on its first run, and keeps the weights on the tiles.

    `model` is an ONNX file or proto, "example:NAME", a `Graph`, or a function (or "file.py:function") that fills one.
    `tensors` names values inside an ONNX model, which are added to the outputs.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        dims: Mapping[str, int] | None = None,
        gradients: Iterable[str] = (),
        tensors: Iterable[str] = (),
        backend: str = "local",
        actors: int | None = None,
        address: str | None = None,
        threads: int | None = None,
        allow_oom: bool = False,
        progress: Progress = silent,
        **options: Unpack[Options],
    ) -> None:
        check_types(dims=dims, gradients=gradients, tensors=tensors, allow_oom=allow_oom, progress=progress)
        home = Home(backend, actors, address, threads)
        check_not_for_training(given := given_options(options))
        source = open_source(model, given, distinct_names(gradients))
        self._progress = progress
        #: Compiles the model without `tensors`. A run with them is refused only if that does not fit either.
        self._plain: Compiler | None = None
        if shown := distinct_names(tensors):
            if not isinstance(source, OnnxSource):
                raise Error("only an ONNX model's values have names; a tile graph shows a tensor with graph.output")
            self._plain = None if allow_oom else Compiler(source, dims, progress)
            source = source.showing(shown)
        keeps_state, allow_oom = bool(source.options["state"]), allow_oom or bool(shown)
        super().__init__(source, Runner(source, home, dims, progress, allow_oom=allow_oom, keeps_state=keeps_state))

    @property
    def onnx_model(self) -> Model | None:
        """The model as it was read, or None for a tile graph."""
        return self._source.onnx_model

    def random_inputs(self) -> dict[str, Array]:
        """Seeded inputs: standard normal floats, and integers that are 0 or 1."""
        return self._runner.compiler.random_inputs()

    @in_turn
    def load(self, inputs: Mapping[str, ArrayLike] | None = None) -> None:
        """Compiles, and puts the weights on the tiles. The first run does this by itself."""
        feeds = checked_feeds(self.inputs, inputs, complete=False)
        compiled = self._checked(self._sizer.compile(feeds), feeds)
        self._carrier.give(compiled, feeds)
        self._runner.load(compiled)

    @in_turn
    def run(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Computes the outputs, in the graph's order."""
        feeds = checked_feeds(self.inputs, inputs, complete=True)
        return self._sizer.run(feeds, lambda compiled: self._carrier.run(self._checked(compiled, feeds), feeds))

    @in_turn
    def numerics(self, inputs: Mapping[str, ArrayLike] | None = None, *, suggest: bool = True) -> Numerics:
        """Finds the nodes that overflow or make a NaN, and measures each node's error against float32.

        With `suggest`, if the outputs are far off, it runs the model again to find a `keep_float32` that helps.
        It follows a first run, in this process, and changes nothing in the session.
        """
        check_types(suggest=suggest)
        feeds = checked_feeds(self.inputs, inputs, complete=True)
        feeds = with_zero_states(self, feeds)
        if not self.onnx_model and self._source.options["tensor_parallel"] > 1:
            raise Error("the numerics are followed on one chip, so not for a tile graph with tensor_parallel")
        sized = self._sizer.with_sizes(feeds) if self.onnx_model else feeds
        subject = ModelSubject(self._source, feeds, sized, self._runner.threads)
        return examine(subject, self._progress, suggest=suggest and bool(self.onnx_model))

    def _checked(self, compiled: Compiled, feeds: Mapping[str, Array]) -> Compiled:
        if self._plain:  # Otherwise the runner refuses what does not fit.
            compiler, plain = self._must_fit(compiled, feeds)
            if not plain.profile.memory.fits:
                raise DoesNotFitError(why_not(plain.profile, compiler.advice(plain)))
        return compiled

    def _must_fit(self, compiled: Compiled, feeds: Mapping[str, Array]) -> tuple[Compiler, Compiled]:
        """The program whose memory decides whether this one may run, and its compiler."""
        if self._plain and not compiled.profile.memory.fits:
            return self._plain, self._plain.compile(self._carrier.with_shapes(feeds) | compiled.graph.deciding)
        return self._runner.compiler, compiled


def operator_lines(compiled: Compiled) -> list[str]:
    return [printable(line) for line in graph_lines(compiled.graph.emitted or compiled.graph.finished())]


def with_zero_states(session: BaseSession, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs of a first run, as the model itself takes them."""
    states = [name for name, spec in session.inputs.items() if spec.is_state and name not in feeds]
    shapes = session._runner.compiler.shapes(session._carrier.with_shapes(feeds)) if states else {}
    return {**feeds, **{name: np.zeros(shapes[name], session.inputs[name].dtype) for name in states}}


def sure_misfit(
    session: Session, inputs: Mapping[str, ArrayLike] | None
) -> tuple[Profile, Callable[[], tuple[Suggestion, ...]]] | None:
    """If a run is sure to be refused: the profile that does not fit, and a function that finds its advice."""
    try:
        feeds = checked_feeds(session.inputs, inputs, complete=False)
        compiler, compiled = session._must_fit(session._sizer.compile(feeds), feeds)
    except Error:  # A shape may depend on an input's value. Any other fault shows again in the run.
        return None
    if compiled.profile.memory.fits or compiled.sizes:  # A run may find smaller sizes.
        return None
    return compiled.profile, lambda: compiler.advice(compiled)


def session_trial(session: BaseSession, inputs: Mapping[str, ArrayLike]) -> Trial:
    return trial_of(session._compiled(inputs))


def output_cuts(session: BaseSession, inputs: Mapping[str, ArrayLike]) -> Mapping[str, Cut]:
    """How the outputs are joined from those of the micro-batches and replicas."""
    return session._compiled(inputs).graph.cuts


def estimate(
    model: ModelLike,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    advice: bool = False,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Profile:
    """The cycles and memory that a run would have, without computing anything or reading the weights.

    Only where a shape depends on data, and its inputs are given, is the model worked out as far as that shape.
    With `advice`, the profile has the `suggestions` of `Session.advice`.
    """
    check_types(advice=advice)
    session = Session(model, dims=dims, gradients=gradients, progress=progress, **options)
    profile = session.estimate(inputs)
    return replace(profile, suggestions=session.advice(inputs)) if advice else profile
