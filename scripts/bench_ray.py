"""Times a model on Ray actors beside the local backend, and shows where the difference goes.

`python scripts/bench_ray.py [MODEL] [--actors N]` also counts the messages that other numbers of actors would send.
"""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import ipusim
from ipusim.runtime.bounds import choose_bounds
from ipusim.runtime.launches import Router
from ipusim.runtime.ray.connection import connect
from ipusim.scheduler.schedule import Schedule

MB = 10**6
ROUNDS = 7
MESSAGE_BYTES, MESSAGES = 15_000, 500


def small_message() -> tuple[float, float]:
    """A whole superstep in which two actors swap 15 kB, and a plain call with as much between two others, in ms."""

    def swaps(graph: ipusim.Graph) -> None:
        x, y = (graph.variable((2, MESSAGE_BYTES // 4), name=name, initial=0) for name in "xy")
        for each in (x, y):
            graph.set_tile_mapping(each, [[0], [1]])
        graph.add(ipusim.Repeat(MESSAGES // 2, ipusim.Sequence(ipusim.Copy(x[::-1], y), ipusim.Copy(y[::-1], x))))
        graph.output("x", x[:, 0])

    class Plain:
        def take(self, data: bytes) -> None:
            pass

        def call(self, other: Any) -> None:
            for _ in range(MESSAGES):
                ray.get(other.take.remote(bytes(MESSAGE_BYTES)))

    with connect(), ipusim.Session(swaps, tiles=2, backend="ray", actors=2) as session:
        import ray

        caller, callee = (ray.remote(num_cpus=0, enable_task_events=False)(Plain).remote() for _ in range(2))
        sides = (lambda: session.run({}), lambda: ray.get(caller.call.remote(callee)))
        seconds = np.empty((ROUNDS, 2))
        for turn, side in np.ndindex(seconds.shape):
            start = time.perf_counter()
            sides[side]()
            seconds[turn, side] = time.perf_counter() - start
    ours_ms, plain_ms = 1000 * seconds[1:].min(axis=0) / MESSAGES
    return ours_ms, plain_ms


def minilm_pipeline() -> tuple[float, float]:
    """Two chips and 16 micro-batches of 8 x 128, on two actors and in one process with one thread, in ms."""
    from support.models import minilm, minilm_inputs

    return on_actors(minilm(), minilm_inputs(16 * 8, 128), rounds=4, ipus=2, micro_batches=16)


def on_actors(
    model: str | Path, inputs: Mapping[str, np.ndarray], actors: int = 2, rounds: int = ROUNDS, **options: Any
) -> tuple[float, float]:
    """The best warm run on actors and the best local one, in milliseconds. They take turns."""
    with (
        ipusim.Session(model, backend="ray", actors=actors, **options) as remote,
        ipusim.Session(model, threads=1, **options) as local,
    ):
        seconds, breakdowns = np.empty((rounds, 2)), []
        for turn, side in np.ndindex(seconds.shape):
            start = time.perf_counter()
            (remote, local)[side].run(inputs)
            seconds[turn, side] = time.perf_counter() - start
            if side == 0:
                breakdowns.append(remote._runner._engine._backend.seconds())
        best = 1 + seconds[1:, 0].argmin()
        print(f"  {traffic(local._runner.compile(inputs).schedule, actors)}")
        for rank, spent in enumerate(breakdowns[best]):
            print(f"  Actor {rank}:", ", ".join(f"{1000 * each:,.0f} ms {task}" for task, each in spent.items()))
    return 1000 * seconds[best, 0], 1000 * seconds[1:, 1].min()


def traffic(schedule: Schedule, actors: int) -> str:
    """From the plans that the actors follow, with each superstep counted once."""
    bounds = choose_bounds(schedule, actors)
    # By superstep, sender and receiver.
    sizes = np.zeros((len(schedule.steps), actors, actors), np.int64)
    for sender in range(actors):
        planner = Router(schedule, bounds, sender)
        for number, step in enumerate(schedule.steps):
            for receiver, contents in planner.sends(step.exchange.needs).items():
                sizes[number, sender, receiver] = sum(c.count * variable.storage.itemsize for variable, c in contents)
    messages = sizes[sizes > 0]
    if not messages.size:
        return f"{actors} actors: no superstep crosses actors"
    busiest_bytes = np.maximum(sizes.sum(axis=1), sizes.sum(axis=2)).max(axis=1).sum()
    return (
        f"{actors} actors: {sizes.any(axis=(1, 2)).sum()} of {len(sizes)} supersteps cross actors; "
        f"{messages.size:,} messages, {messages.sum() / MB:,.1f} MB (median {np.median(messages) / 1000:,.0f} kB, "
        f"largest {messages.max() / 1000:,.0f} kB); each superstep's busiest actor adds up to "
        f"{(sizes > 0).sum(axis=2).max(axis=1).sum():,} messages and {busiest_bytes / MB:,.1f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="example:resnet50")
    parser.add_argument("--actors", type=int, default=2, help="how many to time")
    arguments = parser.parse_args()
    session = ipusim.Session(arguments.model)
    inputs = session.random_inputs()
    remote_ms, local_ms = on_actors(arguments.model, inputs, arguments.actors)
    print(f"{remote_ms:,.0f} ms on {arguments.actors} actors, {local_ms:,.0f} ms locally: {remote_ms / local_ms:.2f}")
    schedule = session._runner.compile(inputs).schedule
    for actors in (2, 4, 8, 16):
        print(traffic(schedule, actors))


if __name__ == "__main__":
    main()
