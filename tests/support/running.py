"""Runs tile graphs and models on in-process groups, counting what each group is delivered."""

from collections import Counter, defaultdict

import numpy as np

import ipusim
from ipusim.dtypes import bytes_of
from ipusim.runtime.engine import Engine
from ipusim.runtime.local import LocalBackend
from ipusim.scheduler.build import build_schedule
from ipusim.sessions.sources import open_source
from ipusim.support.progress import silent


class CountingBackend(LocalBackend):
    def __init__(self, groups):
        super().__init__(groups)
        self.delivered_bytes = defaultdict(list)

    def exchange(self, step):
        inboxes = super().exchange(step)
        self.delivered_bytes[step] = list(map(_bytes_in, inboxes))
        return inboxes


def _bytes_in(inbox):
    """The tiles of any group reach off-chip memory without the exchange."""
    counts = Counter()
    for message in inbox.values():
        counts.update({variable: array.size for variable, array in message.items() if not variable.is_offchip})
    return sum(bytes_of(count, variable.storage) for variable, count in counts.items())


def graph_of(model, feeds, gradients=(), **options):
    shapes = {name: value.shape for name, value in feeds.items()}
    return open_source(model, options, gradients).graph(shapes, feeds, silent)


def schedule_of(graph):
    return build_schedule(graph.tile_graph(), graph.options)


def run_in_groups(graph, feeds, groups):
    backend = CountingBackend(groups)
    return Engine(schedule_of(graph), graph.loaders, backend).run(feeds), backend.delivered_bytes


def assert_same_bits(outputs, expected):
    assert list(outputs) == list(expected)
    for name, value in outputs.items():
        assert (value.dtype, value.shape) == (expected[name].dtype, expected[name].shape), name
        assert value.tobytes() == expected[name].tobytes(), name


def run_by_the_rules(graph, feeds):
    """Runs a graph, and checks that grouping changes no bit and that each tile is delivered what the profile says."""
    session = ipusim.Session(graph, allow_oom=True)
    feeds = {name: feeds[name] for name in graph.inputs}
    outputs, tiles = session.run(feeds), graph.target.tiles
    for groups in sorted({min(2, tiles), min(3, tiles), tiles} - {1}):
        regrouped, delivered_bytes = run_in_groups(graph, feeds, groups)
        assert_same_bits(regrouped, outputs)
        if groups == tiles:
            for number, counted in delivered_bytes.items():
                np.testing.assert_array_equal(counted, session.profile.steps[number].received_bytes)
    return outputs, session.profile


def run_function(function, *arrays, **options):
    """Applies a function of tensors to arrays, by the rules."""
    graph = ipusim.Graph(**options)
    feeds = {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
    graph.output("y", function(*(graph.input(name, value.shape, value.dtype) for name, value in feeds.items())))
    return run_by_the_rules(graph, feeds)[0]["y"]
