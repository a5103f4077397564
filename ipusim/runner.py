"""What every kind of session does: it loads a compiled program on a backend and runs it."""

import contextlib
from collections.abc import Collection, Mapping
from functools import partial

from ipusim.compiler import Compiled, Compiler
from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, RunError
from ipusim.host_memory import host_memory, planning
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile
from ipusim.progress import Progress
from ipusim.runtime.backend import Backend
from ipusim.runtime.engine import Engine
from ipusim.runtime.home import Home
from ipusim.sources import Source


class Runner:
    """Its feeds have passed `checked_feeds`.

    With `keeps_state`, what runs leave on the tiles is brought to the host whenever the tiles are given up, and the
    next program starts from it.
    """

    def __init__(
        self,
        source: Source,
        home: Home,
        dims: Mapping[str, int] | None,
        progress: Progress,
        *,
        allow_oom: bool,
        keeps_state: bool = False,
    ) -> None:
        self.compiler = Compiler(source, dims, progress)
        self._home, self._progress = home, progress
        self._allow_oom, self._keeps_state = allow_oom, keeps_state
        self._latest: Compiled | None = None
        #: That of the last run, or of a program compiled since.
        self.profile: Profile | None = None
        self._backend: Backend | None = None
        self._loaded: tuple[Compiled, Engine] | None = None
        #: The state on the host, and whether the tiles have, or had, a newer one.
        self._state: dict[str, Array] = {}
        self._is_stale = False

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        compiled = self.compiler.compile(feeds)
        if compiled is not self._latest:
            self._latest, self.profile = compiled, compiled.profile
        return compiled

    def load(self, compiled: Compiled) -> Engine:
        if self._loaded is None or self._loaded[0] is not compiled:
            if not compiled.profile.memory.fits and not self._allow_oom:
                raise DoesNotFitError(why_not(compiled.profile, self.compiler.remedies(compiled)))
            with planning():
                self._bring_state_home()
                self._loaded = None
                loaders = compiled.loaders({name: partial(self._state.__getitem__, name) for name in self._state})
                self._backend = self._backend or self._home.start(compiled.schedule.target.tiles)
                self._loaded = compiled, Engine(compiled.schedule, loaders, self._backend, self._progress)
        return self._loaded[1]

    def run(self, compiled: Compiled, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with host_memory():
                engine = self.load(compiled)
                self._is_stale = self._keeps_state
                outputs = engine.run(compiled.with_defaults(feeds), self._progress)
        except RunError:
            self.close()  # so that the next run starts afresh
            raise
        self.profile = compiled.profile_of(engine.trips)
        return outputs

    def state(self, names: Collection[str] | None = None) -> dict[str, Array]:
        """Copies of the state, or of some of it. Before the first run there is none."""
        found = {}
        if self._is_stale:
            if self._loaded is None:
                raise RunError("the trained weights were lost with the tiles; start a new session from a saved model")
            compiled, engine = self._loaded
            variables = {name: variable for name, variable in compiled.state.items() if names is None or name in names}
            with planning():
                found = dict(zip(variables, engine.read(list(variables.values())), strict=True))
        rest = (name for name in self._state if name not in found and (names is None or name in names))
        return found | {name: self._state[name].copy() for name in rest}

    def close(self) -> None:
        try:
            with contextlib.suppress(RunError):  # Whatever needs the state later is told that it was lost.
                self._bring_state_home()
        finally:
            backend, self._backend, self._loaded = self._backend, None, None
            if backend:
                backend.close()

    def _bring_state_home(self) -> None:
        if self._is_stale:
            self._state = self.state()
            self._is_stale = False
