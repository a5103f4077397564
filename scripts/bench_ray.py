"""Times a model on Ray actors beside the local backend, and shows where the difference goes.

`python scripts/bench_ray.py [MODEL] [--actors N]` also counts the messages that other numbers of actors would send.
"""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import ipusim
from ipusim.runtime.bounds import choose_bounds
from ipusim.runtime.launches import Router
from ipusim.scheduler.schedule import Schedule

MB = 10**6
ROUNDS = 7


def on_actors(model: str | Path, inputs: Mapping[str, np.ndarray], actors: int = 2) -> tuple[float, float]:
    """The best warm run on actors and the best local one, in milliseconds. They take turns."""
    with ipusim.Session(model, backend="ray", actors=actors) as remote, ipusim.Session(model, threads=1) as local:
        seconds, breakdowns = np.empty((ROUNDS, 2)), []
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
