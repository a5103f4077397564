"""Decides whether a graph's outputs are right.

Each operator is evaluated on ipusim's own values wherever those are outputs, so errors do not pile up. A result that is
not within a few roundings is then held against the spread that rounding errors, injected at random, cause in the
oracle: wide for a sum that cancels or a Floor beside a whole number, and nil for a result that is well conditioned.
"""

from dataclasses import dataclass, field

import numpy as np
from fuzz.oracles import EXACT, F32, F64, ORACLES, NoAnswerError, Step, agree, epsilon

from ipusim.dtypes import compute_type, is_float

_DRAWS = 24
_MARGIN = 4
# The specification computes these in float32 whatever their type (`stash_type`), or has float32 constants in them.
_SINGLE = {"LayerNormalization", "RMSNormalization", "GroupNormalization", "MeanVarianceNormalization", "Attention"}
_SINGLE |= {"Gelu", "GeGLU", "Resize"}
# These store a product, or a table of weights, in their own type before they go on from it.
_STAGED = {"Conv", "ConvTranspose", "DeformConv", "CausalConvWithState", "Gemm", "GroupedMatMul", "Einsum", "Attention"}
_STAGED |= {"RNN", "GRU", "LSTM", "DFT", "STFT", "RotaryEmbedding", "GridSample", "Resize"}


@dataclass
class Judge:
    #: Gives the type that values of a type are stored in.
    storage: object
    #: ipusim's outputs.
    shown: dict = field(default_factory=dict)
    oracles: tuple = ORACLES
    #: The source of rounding errors, if any are injected.
    noise: np.random.Generator | None = None
    #: What the oracles make of each output.
    answers: dict = field(default_factory=dict)

    def run(self, steps, values):
        values = dict(values)
        for step in steps:
            results = self._evaluate(step, values) if isinstance(step, Step) else step.run(self, values)
            for name, result, dtype in zip(step.outputs, results, step.output_types, strict=True):
                self.answers[name] = result
                if name in self.shown and self.shown[name].shape == result.shape:
                    values[name] = self.shown[name]
                elif self.noise and is_float(dtype) and self.noise.random() < 0.5:
                    values[name] = result  # Between fused operators it is not rounded.
                else:
                    with np.errstate(over="ignore"):
                        values[name] = result.astype(self.storage(dtype)).astype(dtype)
        return values

    def _evaluate(self, step, values):
        inputs = {name: values[name] for name in step.inputs}
        is_noisy = self.noise and step.type not in EXACT
        for oracle in self.oracles:
            try:
                results, width = step.evaluate(inputs, oracle)
            except NoAnswerError:
                continue
            if not is_noisy:
                return results
            types = [*(dtype for dtype, _ in step.inputs.values()), *step.output_types]
            types = [*map(self.storage, types), width, *[F32] * (step.type in _SINGLE)]
            error = max(
                epsilon(dtype if step.type in _STAGED else compute_type(dtype)) for dtype in types if is_float(dtype)
            )
            if any(b"cubic" in attribute.s for attribute in step.nodes[0].attribute):
                error *= 8  # The terms of a cubic's weights are up to eight times their sum.
            settings = step.nodes[0].input[1:] if step.type in ("Resize", "Upsample", "Pow") else ()
            shaken = {name: x if name in settings else self._shaken(x, error, 0) for name, x in inputs.items()}
            results, _ = step.evaluate(shaken, oracle)
            return [self._shaken(result, error, 1) for result in results]
        raise NoAnswerError

    def _shaken(self, x, error, floor):
        """`floor` allows for formulas, such as log(1 + x), whose error is relative to 1 and not to their result."""
        if not is_float(x.dtype):
            return x
        x = x.astype(F64)
        return np.asarray(
            x + np.where(np.isfinite(x), np.abs(x) + floor, 0) * self.noise.uniform(-2, 2, x.shape) * error
        )


def verdicts(g, shown, oracles):
    """For each output, None if it is right by these oracles, and otherwise what is wrong."""
    given = g.feeds | g.constants

    def near(x, answer, slack=0.0):
        return agree(x, answer, x.dtype, storage=g.storage(x.dtype), slack=slack)

    with np.errstate(all="ignore"):
        (judge := Judge(g.storage, shown, oracles)).run(g.steps, given)
        wanted = {name: judge.answers[name] for name in shown}
        found = {
            name: f"shape {x.shape}, not {wanted[name].shape}"
            for name, x in shown.items()
            if x.shape != wanted[name].shape
        }
        right = {name: near(x, wanted[name]) for name, x in shown.items() if name not in found}
        spread = dict.fromkeys(right, 0.0)
        for draw in range(_DRAWS):
            if all(each.all() for each in right.values()):
                break
            try:
                (judge := Judge(g.storage, shown, oracles, np.random.default_rng(draw))).run(g.steps, given)
            except NoAnswerError:
                continue
            for name in right:
                x, shaken = shown[name], judge.answers[name]
                distance = np.abs(shaken.astype(F64) - wanted[name].astype(F64))
                spread[name] = np.fmax(spread[name], np.where(np.isfinite(distance), distance, 0))
                right[name] |= near(x, shaken) | near(x, wanted[name], _MARGIN * spread[name])
    for name, each in right.items():
        found[name] = None
        if not each.all():
            place = tuple(np.argwhere(~each)[0].tolist())
            found[name] = (
                f"{np.sum(~each)} of {each.size} differ; {place} is {shown[name][place]}, not {wanted[name][place]}"
            )
    return found
