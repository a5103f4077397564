"""One trial: a random graph with tensor parallelism, offloading and I/O tiles, against its plain run."""

import random

import numpy as np
from fuzz.batches import is_close
from fuzz.graphs import make_trial
from onnx import TensorProto, helper, numpy_helper

import ipusim
from support.chips import check_rules

_SYSTEM = ("tensor_parallel", "offload", "io_tiles")


def make_system_trial(seed):
    """Some inputs come from a lookup in a weight instead, so that they reach the graph shared out."""
    trial = make_trial(seed, random.Random(seed).choice([None, None, 6, 12]))
    g, graph, parts = trial.g, trial.model.graph, trial.g.choose(2, 2, 3)
    tables = [x for x in graph.input if g.feeds[x.name].size % parts == 0 and g.feeds[x.name].dtype.kind == "f"]
    for declared in (each for each in tables if each.name not in trial.gradients and g.chance(0.8)):
        name, value = declared.name, g.feeds.pop(declared.name)
        axis = g.between(0, value.ndim)
        graph.initializer.append(
            numpy_helper.from_array(np.stack([np.zeros_like(value), value], axis), f"{name} table")
        )
        graph.node.insert(0, helper.make_node("Gather", [f"{name} table", f"{name} row"], [name], axis=axis))
        declared.CopyFrom(helper.make_tensor_value_info(f"{name} row", TensorProto.INT64, []))
        g.feeds[f"{name} row"] = np.array(1)
    tiles = min(trial.options["tiles"], 64)
    trial.options |= {"target": "gc200", "tiles": tiles, "tensor_parallel": parts, "offload": g.maybe("weights")}
    trial.options["io_tiles"] = g.between(0, min(tiles - 1, 2))
    return trial


def check_system(trial):
    """Raises AssertionError for a wrong result. Returns words for what happened, to be counted."""
    g, keywords = trial.g, {"gradients": trial.gradients, "allow_oom": True}
    plain = ipusim.Session(trial.model, **keywords, **{k: v for k, v in trial.options.items() if k not in _SYSTEM})
    seeded = [name for name in plain.inputs if name not in g.feeds]
    feeds = {name: g.numpy().standard_normal(g.known[name.removesuffix(".grad")].shape) for name in seeded} | g.feeds
    feeds, notes = {name: np.asarray(x) for name, x in feeds.items()}, []
    session = ipusim.Session(trial.model, **keywords, **trial.options)
    try:
        session.estimate(feeds)
    except ipusim.Error as error:
        if "cannot be spread over" not in str(error):
            raise
        session = ipusim.Session(trial.model, **keywords, **trial.options | {"tensor_parallel": 1})
    outputs, expected = session.run(feeds), plain.run(feeds)
    for name, value in expected.items():
        assert is_close(outputs[name], value, trial), f"{name} differs: {outputs[name]} for {value}"
    chip = session.profile.chip
    if chip.tiles * chip.ipus <= 12:
        check_rules(session, feeds, outputs)
        notes.append("a group for each tile")
    kinds = {operator.type for operator in session.profile.operators}
    notes += sorted(kinds & {"AllReduce", "AllGather", "OwnShare", "OffchipLoad"})
    return notes + ["shared among chips"] * (chip.tensor_parallel > 1)
