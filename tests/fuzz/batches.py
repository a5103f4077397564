"""One trial: a random graph with micro-batches, replicas, pins and threads, against the run of the whole batch."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fuzz.graphs import make_trial
from onnx import helper

import ipusim
from ipusim.dtypes import is_float
from support.running import assert_same_bits

_DEPLOYMENT = ("ipus", "pins", "micro_batches", "replicas", "recompute")


def make_batch_trial(seed):
    """No recipe chooses these sizes, so an axis that has one is the batch. Weights that have it become inputs."""
    samples = random.Random(seed).choice([9, 10, 10, 14])
    trial = make_trial(seed, samples)
    g, graph = trial.g, trial.model.graph
    static = {name for node in graph.node if node.op_type == "Compress" for name in node.input}
    movable = [tensor for tensor in graph.initializer if samples in tensor.dims and tensor.name not in static]
    for tensor in filter(lambda _: g.chance(0.9), movable):
        g.feeds[tensor.name] = g.constants.pop(tensor.name)
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)
    symbol = g.choose("batch", "n") if g.feeds["v0"].shape[0] == samples else "batch"
    for dim in (dim for each in graph.input for dim in each.type.tensor_type.shape.dim if dim.dim_value == samples):
        dim.dim_param = symbol
    parts = g.choose(*(each for each in range(2, samples + 1) if samples % each == 0))
    replicas = g.choose(*(each for each in range(1, min(parts, 5) + 1) if parts % each == 0))
    options = trial.options
    options |= {"micro_batches": parts // replicas, "replicas": replicas, "tiles": min(options["tiles"], 64)}
    if options["ipus"] > 1 and g.chance(0.6):
        rows = ipusim.estimate(trial.model, g.feeds, tiles=1).operators
        names = [row.name for row in rows for node in graph.node if row.name == node.output[0] and _is_plain(node)]
        options["pins"] = {g.choose(*names): g.between(0, options["ipus"] - 1) for _ in names[:2]}
    return trial


def _is_plain(node):
    """With parts, a branch or a loop is resolved when compiling, and may then have no work of its own to pin."""
    return not any(attribute.HasField("g") for attribute in node.attribute)


def check_in_parts(trial):
    """Raises AssertionError for a wrong result. Returns words for what happened, to be counted."""
    g, keywords = trial.g, {"gradients": trial.gradients, "allow_oom": True}
    plain = ipusim.Session(trial.model, **keywords, **{k: v for k, v in trial.options.items() if k not in _DEPLOYMENT})
    seeded = [name for name in plain.inputs if name not in g.feeds]
    feeds = {name: g.numpy().standard_normal(g.known[name.removesuffix(".grad")].shape) for name in seeded} | g.feeds
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    expected = plain.run(feeds)
    session = ipusim.Session(trial.model, threads=g.choose(1, 3), **keywords, **trial.options)
    try:
        outputs = session.run(feeds)
    except ipusim.RunError:
        raise
    except ipusim.Error as error:
        return [f"refused: {_why_not(trial, expected, error)}"]
    if any("statistics from each part" in note for note in session.profile.notes):
        return ["ran, with statistics of each part"]
    for name, value in expected.items():
        assert is_close(outputs[name], value, trial), f"{name} differs: {outputs[name]} for {value}"
    notes = ["ran as the whole batch does", *(f"with {key}" for key in ("pins",) if trial.options.get(key))]
    if g.chance(0.2):
        _check_threads(session, feeds, outputs)
        notes.append("shared by threads")
    return notes + ["with gradients"] * bool(trial.gradients)


def is_close(found, expected, trial):
    """Another split of a sum rounds differently."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_float(expected.dtype):
        return np.array_equal(found, expected)
    sizes = [trial.g.storage(x.dtype).itemsize for x in trial.g.known.values() if is_float(x.dtype)]
    share = {2: 0.03, 4: 1e-4, 8: 1e-9}[min(sizes)]
    found, expected = found.astype(float), expected.astype(float)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
    return np.allclose(found, expected, rtol=share, atol=share * largest, equal_nan=True)


def _check_threads(session, feeds, outputs):
    others = {name: -x if is_float(x.dtype) and x.size > 8 else x for name, x in feeds.items()}
    expected = [outputs, session.run(others)] * 2
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(session.run, [feeds, others] * 2), expected, strict=True):
            assert_same_bits(found, wanted)


def _why_not(trial, expected, error):
    """Runs each sample by itself. If their outputs make up the whole batch's, the refusal may be needless."""
    samples, feeds = trial.samples, trial.g.feeds
    if any(x.shape.count(samples) > 1 for x in feeds.values()):
        return "an input has the batch twice"
    session = ipusim.Session(trial.model, tiles=1, allow_oom=True, precision=trial.options["precision"])

    def run(*chosen):
        cut = {name: x.take(chosen, x.shape.index(samples)) for name, x in feeds.items() if samples in x.shape}
        return session.run(feeds | cut)

    try:
        run(0, 1, 2)  # One sample would broadcast against anything.
        alone = [run(sample) for sample in range(samples)]
    except ipusim.Error:
        return "the model works for the whole batch only"
    if any(all(is_close(each[name], alone[0][name], trial) for each in alone) for name in alone[0]):
        return "an output hides the samples, by NaN, ties or its size"
    if all(_makes_up([each[name] for each in alone], expected[name], trial) for name in alone[0]):
        return f"although these samples seem independent: {error}"
    return "the samples are not independent"


def _makes_up(parts, whole, trial):
    if whole.size != sum(part.size for part in parts) or len({part.size for part in parts}) > 1:
        return False
    rounds = (each for each in range(1, parts[0].size + 1) if parts[0].size % each == 0)
    joined = (np.concatenate([part.reshape(each, -1) for part in parts], 1).reshape(whole.shape) for each in rounds)
    return any(is_close(each, whole, trial) for each in joined)
