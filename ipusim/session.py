"""Sessions and estimates: the path from a model to outputs and a profile."""

from collections.abc import Iterable, Mapping
from typing import Self, Unpack

from numpy.typing import ArrayLike

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.frontend.inputs import Input, checked_feeds
from ipusim.frontend.load import Model
from ipusim.options import Options, given_options
from ipusim.profiling.fit import Remedy
from ipusim.profiling.profile import Profile
from ipusim.progress import Progress, silent
from ipusim.runner import Runner
from ipusim.runtime.home import Home
from ipusim.sources import ModelLike, Source, open_source


class BaseSession:
    """What sessions that run and sessions that train have in common."""

    def __init__(self, source: Source, runner: Runner) -> None:
        self._source, self._runner = source, runner

    @property
    def inputs(self) -> Mapping[str, Input]:
        """The type and shape of each input."""
        return self._source.inputs

    @property
    def profile(self) -> Profile:
        """The profile of the last run, also if that was refused for not fitting."""
        if self._runner.profile is None:
            raise Error("there is no profile before the first run; the method estimate gives one without running")
        return self._runner.profile

    def estimate(self, inputs: Mapping[str, ArrayLike] | None = None) -> Profile:
        """The profile that a run would have. Inputs are needed only where they decide a shape."""
        return self._runner.compile(checked_feeds(self.inputs, inputs or {}, complete=False)).profile

    def remedies(self, inputs: Mapping[str, ArrayLike] | None = None) -> tuple[Remedy, ...]:
        """If the model does not fit: changes of options with which it was estimated again, and does."""
        compiled = self._runner.compile(checked_feeds(self.inputs, inputs or {}, complete=False))
        return self._runner.compiler.remedies(compiled)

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
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        dims: Mapping[str, int] | None = None,
        gradients: Iterable[str] = (),
        backend: str = "local",
        actors: int | None = None,
        address: str | None = None,
        allow_oom: bool = False,
        progress: Progress = silent,
        **options: Unpack[Options],
    ) -> None:
        home = Home(backend, actors, address)
        names = [gradients] if isinstance(gradients, str) else list(dict.fromkeys(gradients or ()))
        source = open_source(model, given_options(options), names)
        super().__init__(source, Runner(source, home, dims, progress, allow_oom=allow_oom))

    @property
    def onnx_model(self) -> Model | None:
        """The model as it was read, or None for a tile graph."""
        return self._source.onnx_model

    def random_inputs(self) -> dict[str, Array]:
        """Seeded inputs: standard normal floats, and integers that are 0 or 1."""
        return self._runner.compiler.random_inputs()

    def load(self, inputs: Mapping[str, ArrayLike] | None = None) -> None:
        """Compiles, and puts the weights on the tiles. The first run does this by itself."""
        self._runner.load(self._runner.compile(checked_feeds(self.inputs, inputs or {}, complete=False)))

    def run(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Computes the outputs, in the graph's order."""
        feeds = checked_feeds(self.inputs, {} if inputs is None else inputs, complete=True)
        return self._runner.run(self._runner.compile(feeds), feeds)


def estimate(
    model: ModelLike,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Profile:
    """The cycles and memory that a run would have, without computing anything or reading the weights."""
    return Session(model, dims=dims, gradients=gradients, progress=progress, **options).estimate(inputs)
