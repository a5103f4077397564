"""The float32 twin of a schedule: the same steps on the same tiles, with nothing rounded to half precision."""

from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, DType, is_float
from ipusim.kernels.bits import Reinterpret
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.rounding import Rounding
from ipusim.kernels.vertices import Kernel, Vertices
from ipusim.layout.views import Variable, View
from ipusim.scheduler.schedule import Schedule

# 8-bit floats are left: a model that uses them quantises on purpose.
_HALVES = (FLOAT16, np.dtype(ml_dtypes.bfloat16))


def widened(schedule: Schedule) -> tuple[Schedule, dict[Variable, Variable]]:
    """Returns the twin and each variable's twin. Its steps run in one group, as the original's program directs."""
    vertices = (each for step in schedule.steps for each in step.vertices)
    raw_bits = {v for each in vertices if isinstance(each.kernel, Reinterpret) for v in each.outputs[0].variables}
    twins = {
        v: v if v in raw_bits else replace(v, dtype=_type(v.dtype), storage=_storage(v)) for v in schedule.mappings
    }

    def twin(old: Vertices) -> Vertices:
        inputs, outputs = (tuple(twin_view(each, twins) for each in views) for views in (old.inputs, old.outputs))
        return replace(old, kernel=_kernel(old.kernel), inputs=inputs, outputs=outputs)

    wide = replace(
        schedule,
        steps=tuple(replace(step, vertices=tuple(map(twin, step.vertices))) for step in schedule.steps),
        mappings={twins[variable]: mapping for variable, mapping in schedule.mappings.items()},
        outputs={},
        zeroed=frozenset(twins[variable] for variable in schedule.zeroed),
        rounding=Rounding(),
    )
    return wide, twins


def twin_view(view: View, twins: Mapping[Variable, Variable]) -> View:
    return replace(view.substitute(lambda variable: View.of(twins[variable])), dtype=_type(view.dtype))


def _type(dtype: DType) -> DType:
    return FLOAT32 if dtype in _HALVES else dtype


def _storage(variable: Variable) -> DType:
    """The codes that `quantize` makes are floats that are stored as integers. Their twins are not rounded."""
    return _type(variable.dtype if is_float(variable.dtype) else variable.storage)


def _formula(formula: Formula) -> Formula:
    return Formula(tuple(step._replace(dtype=_type(step.dtype)) for step in formula.instructions))


def _kernel(kernel: Kernel) -> Kernel:
    if isinstance(kernel, Map):
        return Map(_formula(kernel.formula))
    if isinstance(kernel, Reduce):
        before, after = (formula and _formula(formula) for formula in (kernel.before, kernel.after))
        return replace(kernel, before=before, after=after)
    return kernel
