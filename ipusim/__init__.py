"""A simulator of Graphcore-style IPUs: real outputs from tiles, with cycles and memory for each."""

import importlib
from typing import TYPE_CHECKING, Any

from ipusim.errors import DoesNotFitError, Error, RunError

if TYPE_CHECKING:
    from ipusim import backend, expr, ops
    from ipusim.eager.compute_set import ComputeSet
    from ipusim.eager.graph import Graph
    from ipusim.eager.operands import Ragged
    from ipusim.eager.programs import Copy, Execute, If, Repeat, RepeatWhile, Sequence
    from ipusim.frontend.pytorch.api import from_torch, to_torch
    from ipusim.generation.session import Generation, GenerationSession
    from ipusim.ir.tensor import Tensor
    from ipusim.kernels.custom import Vertex
    from ipusim.planning.plans import Plan
    from ipusim.profiling.files import load_profile, save_profile
    from ipusim.profiling.profile import Profile
    from ipusim.reports.page import save_report
    from ipusim.reports.perfetto import save_trace
    from ipusim.reports.tables import save_operators
    from ipusim.sessions.plans import plans
    from ipusim.sessions.session import Session, estimate
    from ipusim.sweeps.running import sweep
    from ipusim.targets import Target, load_target
    from ipusim.training.optimizers import LAMB, LARS, SGD, Adam, AdamW
    from ipusim.training.session import StepResult, TrainingSession
    from ipusim.tuning.api import Tuned, tune

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "ComputeSet",
    "Copy",
    "DoesNotFitError",
    "Error",
    "Execute",
    "Generation",
    "GenerationSession",
    "Graph",
    "If",
    "Plan",
    "Profile",
    "Ragged",
    "Repeat",
    "RepeatWhile",
    "RunError",
    "Sequence",
    "Session",
    "StepResult",
    "Target",
    "Tensor",
    "TrainingSession",
    "Tuned",
    "Vertex",
    "backend",
    "estimate",
    "expr",
    "from_torch",
    "load_profile",
    "load_target",
    "ops",
    "plans",
    "save_operators",
    "save_profile",
    "save_report",
    "save_trace",
    "sweep",
    "to_torch",
    "tune",
]

# Names are imported when first used, so that `ipusim --help` and Ray's actors do not wait for onnx.
_MODULES = {"backend": "ipusim.backend", "ops": "ipusim.ops", "expr": "ipusim.expr"}
_HOMES = {
    "Graph": "eager.graph",
    "ComputeSet": "eager.compute_set",
    "Ragged": "eager.operands",
    "Vertex": "kernels.custom",
    **dict.fromkeys(("Copy", "Execute", "If", "Repeat", "RepeatWhile", "Sequence"), "eager.programs"),
    "Tensor": "ir.tensor",
    "Profile": "profiling.profile",
    **dict.fromkeys(("load_profile", "save_profile"), "profiling.files"),
    "save_trace": "reports.perfetto",
    "save_operators": "reports.tables",
    "save_report": "reports.page",
    **dict.fromkeys(("Session", "estimate"), "sessions.session"),
    **dict.fromkeys(("from_torch", "to_torch"), "frontend.pytorch.api"),
    "Plan": "planning.plans",
    "plans": "sessions.plans",
    **dict.fromkeys(("Tuned", "tune"), "tuning.api"),
    "sweep": "sweeps.running",
    **dict.fromkeys(("Target", "load_target"), "targets"),
    **dict.fromkeys(("SGD", "Adam", "AdamW", "LAMB", "LARS"), "training.optimizers"),
    **dict.fromkeys(("StepResult", "TrainingSession"), "training.session"),
    **dict.fromkeys(("Generation", "GenerationSession"), "generation.session"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(_MODULES[name])
    if name in _HOMES:
        return getattr(importlib.import_module(f"ipusim.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ipusim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
