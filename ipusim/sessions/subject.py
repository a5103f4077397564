"""A session's model and inputs, as `--numerics` examines them."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipusim.dtypes import Array
from ipusim.frontend.inputs import bound_shapes
from ipusim.layout.memo import compiling
from ipusim.numerics.diagnosis import Diagnosis, diagnose
from ipusim.numerics.trials import Run
from ipusim.options import Options, all_options
from ipusim.runtime.home import Home
from ipusim.sessions.carrying import Carrier
from ipusim.sessions.runner import Runner
from ipusim.sessions.sizing import Sizer
from ipusim.sessions.sources import Source
from ipusim.support.progress import Progress


@dataclass(frozen=True)
class ModelSubject:
    source: Source
    feeds: Mapping[str, Array]
    #: The feeds together with the sizes that depend on them.
    sized: Mapping[str, Array]
    threads: int | None

    @property
    def options(self) -> Options:
        return self.source.options

    def diagnose(self, changes: Mapping[str, Any], progress: Progress) -> Diagnosis:
        source = self.source
        shapes = bound_shapes(source.inputs, self.feeds, {}, source.default_dims)
        plain: dict[str, Any] = {"state": {}, "offload": (), "tensor_parallel": 1} if source.onnx_model else {}
        with compiling():
            return diagnose(source.graph(shapes, self.sized, progress, **plain, **changes), self.feeds, progress)

    def run(self, changes: Mapping[str, Any], progress: Progress) -> Run:
        source = copy.copy(self.source)
        source.options = all_options({**source.options, **changes})
        runner = Runner(source, Home("local", None, None, self.threads), None, progress, allow_oom=True)
        with contextlib.closing(runner):
            carrier = Carrier(source, runner)
            outputs = Sizer(runner, carrier).run(self.feeds, lambda compiled: carrier.run(compiled, self.feeds))
        assert runner.profile
        return Run(outputs, runner.profile)
