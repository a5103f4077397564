"""One trial: a random graph with random settings, run on tiles and compared with the oracles."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from fuzz import arithmetic, control, movement, networks  # noqa: F401  They fill the table of recipes.
from fuzz.builder import FLOATS, INTEGERS, Builder
from fuzz.judge import verdicts
from fuzz.oracles import F64, ORACLES, NoAnswerError
from fuzz.recipes import grow

import ipusim
from ipusim.dtypes import is_float
from ipusim.frontend.onnx.order import node_inputs, sorted_nodes
from ipusim.runtime.engine import Engine
from ipusim.runtime.local import LocalBackend
from support.chips import check_rules
from support.running import assert_same_bits

_STEP = 1e-6


@dataclass
class Trial:
    seed: int
    g: Builder
    model: onnx.ModelProto
    options: dict
    gradients: list
    #: How many groups the tiles are also run in.
    groups: int
    samples: int = 0

    def __str__(self):
        return f"{onnx.printer.to_text(self.model)}\n{self.options}, gradients={self.gradients}, groups={self.groups}"


def make_trial(seed, samples=None):
    """With `samples`, the first input has one more axis, of that size."""
    source, newest = random.Random(seed), onnx.defs.onnx_opset_version()
    differentiates = source.random() < 0.09
    opset = source.choice([source.randint(7, newest), source.randint(17, newest)])
    g = Builder(source, opset, [F64] if differentiates else [FLOATS[0], *FLOATS[: 3 + (opset >= 13)]])
    g.is_half = not differentiates and g.chance(0.1)
    dtype = g.choose(*g.floats) if differentiates or g.chance(0.75) else g.choose(*INTEGERS, np.dtype(bool))
    shape = g.shape(g.choose(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5), 150 if samples else 1500)
    if samples:
        axis = g.choose(0, 0, 0, 1)
        shape = (*shape[:axis], samples, *shape[axis:4]) if all(shape) else (samples, 0, 3)
    g.values.append(g.data(shape, dtype, 1 if samples else 0.95, wild=0.1))
    grow(g, g.choose(1, 1, 2, 2, 2, 3, 3, 4, 6))

    read = {name for step in g.steps for node in step.nodes for name in node_inputs(node)}
    disputed = {name for step in g.disputed for name in (*step.inputs, *step.outputs)}
    share = g.choose(0, 0, 0.3, 1)
    made = [name for step in g.steps for name in step.outputs]
    model = g.model([name for name in made if name not in read or name in disputed or g.chance(share)])

    tiles = g.choose(1, 2, 2, 3, 3, 3, 4, 5, 7, 8, 13, 16, g.choose(64, 100, 257, 1472))
    options = {"tiles": tiles, "spread": g.chance(0.7), "memory_proportion": g.choose(*[0.6] * 6, 1, 0.01, 0.001)}
    options |= {name: g.chance(0.7) for name in ("fuse", "in_place", "fold_batch_norm")}
    options["target"] = g.choose("gc200", "gc200", "bow", "c600", "gc2" if tiles < 1000 else "gc200")
    options["precision"] = "float16" if g.is_half else None
    used = {name for node in sorted_nodes(model.graph) for name in node_inputs(node)}
    differentiates &= all(g.known[name].dtype == F64 for name in made if is_float(g.known[name].dtype))
    gradients = [name for name in g.leaves if name in used and g.chance(0.7)] if differentiates else []
    options |= {"ipus": g.choose(2, 2, 3, 4) if g.chance(0.25) else 1, "recompute": bool(gradients) and g.chance()}
    tiles *= options["ipus"]
    groups = min(tiles, g.choose(2, 3, min(tiles, 6))) if g.chance(0.25) else 1
    return Trial(seed, g, model, options, gradients, groups, samples or 0)


def check_trial(trial):
    """Raises AssertionError for a wrong result. Returns words for what was compared, to be counted."""
    g, notes = trial.g, []
    session = ipusim.Session(trial.model, gradients=trial.gradients, allow_oom=True, **trial.options)
    seeded = [name for name in session.inputs if name not in g.feeds]
    seeds = {name: g.numpy().standard_normal(g.known[name.removesuffix(".grad")].shape) for name in seeded}
    feeds = {name: np.asarray(x) for name, x in (g.feeds | seeds).items()}
    outputs = session.run(feeds)
    assert_same_bits(session.run(feeds), outputs)
    if (tiles := trial.options["tiles"] * trial.options["ipus"]) > trial.options["tiles"]:
        notes.append("on several chips")
    if trial.groups == tiles > 1:
        check_rules(session, feeds, outputs)
        notes.append("a group for each tile")
    elif trial.groups > 1:
        compiled = session._compiled(feeds)
        engine = Engine(compiled.schedule, compiled.loaders({}), LocalBackend(trial.groups))
        assert_same_bits(engine.run(compiled.schedule_inputs(feeds)), outputs)
        notes.append("regrouped")
    try:
        notes += _check_values(g, {each.name: outputs[each.name] for each in trial.model.graph.output})
    except NoAnswerError:
        return notes
    return notes + (_check_gradients(trial, outputs, seeds) if trial.gradients else [])


def _check_values(g, shown):
    """Where the oracles differ, ipusim must side with one. The notes say which, so that the choice can be reviewed."""
    first = verdicts(g, shown, ORACLES)
    second = verdicts(g, shown, ORACLES[::-1]) if any(first.values()) else first
    makers = {name: step for step in g.steps for name in step.outputs}
    for name in shown:
        assert not (first[name] and second[name]), f"{makers[name].type} {name}: {first[name]} | {second[name]}"
    sides = (f"{step.type} as {ORACLES[any(first.get(name) for name in step.outputs)]}" for step in g.disputed)
    return ["compared", *sides]


def _check_gradients(trial, outputs, seeds):
    """Against central differences along a random direction, where the function is smooth."""
    g = trial.g
    directions = {name: g.numpy().standard_normal(g.known[name].shape) for name in trial.gradients}
    model = onnx.ModelProto()
    model.CopyFrom(trial.model)
    declared = {each.name for each in model.graph.input}
    model.graph.input.extend(onnx.helper.make_tensor_value_info(n, 11, None) for n in directions if n not in declared)
    session = ipusim.Session(model, tiles=1, allow_oom=True)

    def loss(step):
        moved = {name: np.asarray(g.known[name] + step * direction) for name, direction in directions.items()}
        results = session.run(g.feeds | moved)
        return np.concatenate([[0], *((results[n.removesuffix(".grad")] * seed).ravel() for n, seed in seeds.items())])

    with np.errstate(all="ignore"):
        below, here, above = (loss(step) for step in (-_STEP, 0, _STEP))
        slope = (above - below).sum() / (2 * _STEP)
        found = sum(float((outputs[f"{name}.grad"] * direction).sum()) for name, direction in directions.items())
        bend = np.abs(above + below - 2 * here).sum() / _STEP
        scale = np.abs(above - below).sum() / (2 * _STEP)
        if not np.isfinite([slope, bend]).all() or bend > 1e-4 * scale or np.abs(here).max() > 1e6:
            return []
        # 0 times infinity, as in the root of a Relu, is NaN by the chain rule although the function is flat there.
        if np.isnan(found):
            return ["gradient is NaN"]
        room = 1e-6 * scale + bend + 1e-15 * (1 + np.abs(here)).sum() / _STEP
    assert abs(found - slope) <= room, f"gradient: the slope is {slope}, not {found}"
    return ["gradient compared"]
