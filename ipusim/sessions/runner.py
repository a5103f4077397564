"""What every kind of session does: it loads a compiled program on a backend and runs it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import partial

from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, Error, RunError
from ipusim.ir.operators import Loader
from ipusim.layout.memo import compiling
from ipusim.layout.shares import joined
from ipusim.layout.views import Variable
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile
from ipusim.runtime.engine import hidden_state
from ipusim.runtime.footprint import check_footprint
from ipusim.runtime.home import Home
from ipusim.runtime.recovery import DurableEngine
from ipusim.runtime.stash import Stash
from ipusim.sessions.compiler import Compiled, Compiler
from ipusim.sessions.sources import Source
from ipusim.sessions.turns import Turns
from ipusim.support.host_memory import host_memory
from ipusim.support.progress import Progress


class Runner:
    """Its feeds have passed `checked_feeds`, and its callers hold the lock of `turns`.

    With `keeps_state`, what runs leave on the tiles is brought to the host whenever the tiles are given up, and the
    next program starts from it. A constant that `is_shared` stays on the tiles, if the next program has it there too.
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
        is_shared: Callable[[Variable], bool] = lambda _: False,
    ) -> None:
        self.compiler = Compiler(source, dims, progress)
        self._home, self._progress, self.threads = home, progress, home.threads
        self._allow_oom, self._keeps_state, self._is_shared = allow_oom, keeps_state, is_shared
        self._latest: Compiled | None = None
        #: That of the last run, or of a program compiled since.
        self._profile: Profile | None = None
        self.turns = Turns()
        self._engine = DurableEngine(home, progress)
        self._loaded: Compiled | None = None
        #: The state on the host, and whether the tiles have a newer one.
        self._state: Mapping[str, Array] = {}
        self._is_stale = self._starts_afresh = False

    @property
    def profile(self) -> Profile | None:
        """A thread that has run gets its own run's, whatever others have done since."""
        return self.turns.own.profile or self._profile

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        compiled = self.compiler.compile(feeds)
        if compiled is not self._latest and not compiled.is_probe:
            self._latest, self._profile, self.turns.own.profile = compiled, compiled.profile, None
        return compiled

    def load(self, compiled: Compiled) -> None:
        if self._loaded is not compiled or self._starts_afresh:
            if not compiled.profile.memory.fits and not self._allow_oom and not compiled.is_probe:
                raise DoesNotFitError(why_not(compiled.profile, self.compiler.advice(compiled)))
            with compiling():
                check_footprint(compiled.schedule, "the run", holds_tiles=self._home.is_here)
                self._bring_state_home()
                before, self._loaded = self._shared(self._loaded) if self._loaded else {}, None
                kept = {new: before[key] for key, new in self._shared(compiled).items() if key in before}
                state: dict[str, Loader] = {
                    name: partial(_value_for, variables[0], self._state, name)
                    for name, variables in _state_of(compiled).items()
                    if name in self._state
                }
                hidden = {each: state[each.name] for each in hidden_state(compiled.schedule) if each.name in state}
                wanted = {*self._shared(compiled).values(), *itertools.chain(*compiled.state.values())}
                expendable = frozenset(compiled.schedule.resident) - wanted
                self._engine.load(compiled.schedule, {**compiled.loaders(state), **hidden}, kept, expendable)
                self._loaded, self._starts_afresh = compiled, False

    def run(self, compiled: Compiled, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self.turns.own.profile = self._profile  # In case the run is refused.
        try:
            with host_memory():
                self.load(compiled)
                # Random nodes count their draws, and must go on counting in the program for another size.
                self._is_stale = (self._keeps_state or bool(compiled.sizes)) and not compiled.is_probe
                outputs, course = self._engine.run(compiled.schedule_inputs(feeds))
        except RunError:
            # So that the next run starts afresh.
            (self._engine.close if self._home.can_fail else self.close)()
            raise
        self._profile = self.turns.own.profile = compiled.profile_of(course)
        return outputs

    def state(self, names: Collection[str] | None = None) -> Iterator[tuple[str, Array]]:
        """Copies of the state, or of some of it, one after another. Before the first run there is none."""
        if self._is_stale and not self._engine.is_loaded:
            with contextlib.closing(self._engine):
                self._bring_state_home()
        return self._read_state(names)

    def restore(self, state: Iterable[tuple[str, Array]]) -> None:
        """Replaces the state, wholly or not at all."""
        with host_memory():
            self._state, self._loaded, self._is_stale = self._kept(state), None, False

    def forget_state(self) -> None:
        """The next run starts from the first values of the state."""
        self._state, self._is_stale, self._starts_afresh = {}, False, True

    def close(self) -> None:
        try:
            if self._engine.is_loaded:
                with contextlib.suppress(RunError):  # Whatever needs the state later tries again.
                    self._bring_state_home()
        finally:
            # Tiles in this process cannot be built again, so they stay if they have the only copy of the state.
            if self._home.can_fail or not self._is_stale:
                self._engine.close()
            if not self._is_stale:
                self._engine, self._loaded = DurableEngine(self._home, self._progress), None

    def _shared(self, compiled: Compiled) -> dict[Hashable, Variable]:
        """Those that their names and their tiles tell apart."""
        schedule, found = compiled.schedule, defaultdict[Hashable, list[Variable]](list)
        for variable in filter(self._is_shared, schedule.resident):
            found[variable.likeness, schedule.mappings[variable]].append(variable)
        return {key: variables[0] for key, variables in found.items() if len(variables) == 1}

    def _read_state(self, names: Collection[str] | None) -> Iterator[tuple[str, Array]]:
        on_tiles = _state_of(self._loaded) if self._loaded and self._is_stale else {}
        wanted = {name: _one_of_each_share(each) for name, each in on_tiles.items() if names is None or name in names}
        values = iter(self._engine.read([variable for variables in wanted.values() for variable in variables]))
        for name, variables in wanted.items():
            yield name, joined([(variable.shares, next(values)) for variable in variables])
        for name in self._state:
            if name not in on_tiles and (names is None or name in names):
                yield name, self._state[name].copy()

    def _bring_state_home(self) -> None:
        if self._is_stale:
            with host_memory():
                self._state, self._is_stale = self._kept(self._read_state(None)), False

    def _kept(self, state: Iterable[tuple[str, Array]]) -> Mapping[str, Array]:
        """Where actors share the state, it may be more than this process can hold."""
        return Stash(state) if self._home.can_fail else dict(state)


def _state_of(compiled: Compiled) -> dict[str, list[Variable]]:
    return compiled.state | {variable.name: [variable] for variable in hidden_state(compiled.schedule)}


def _one_of_each_share(variables: list[Variable]) -> list[Variable]:
    """Of copies, the first."""
    return list({variable.shares: variable for variable in reversed(variables)}.values())


def _value_for(variable: Variable, state: Mapping[str, Array], name: str) -> Array:
    value = state[name]
    if (value.shape, value.dtype) != (variable.whole_shape, variable.storage):
        raise Error(
            f"the saved state of {variable.name} is {value.dtype}{list(value.shape)}, "
            f"but the program needs {variable.storage}{list(variable.whole_shape)}"
        )
    return value
