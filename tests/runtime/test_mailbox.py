"""Messages between two real actors of one node."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ipusim
from ipusim.layout.views import Variable
from ipusim.runtime.ray import mailbox
from ipusim.runtime.ray.backend import RayBackend
from ipusim.runtime.ray.internals import call_on
from ipusim.runtime.ray.messages import Codec
from support.running import assert_same_bits, schedule_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="channels are used only on Linux")


def one_way(size):
    graph = ipusim.Graph(tiles=2)
    x, y = graph.input("x", (1, size)), graph.variable((1, size), name="y")
    graph.set_tile_mapping(x, [[0]])
    graph.set_tile_mapping(y, [[1]])
    graph.add(ipusim.Copy(x, y))
    graph.output("y", y)
    return schedule_of(graph)


@pytest.fixture(scope="module")
def backend():
    backend = RayBackend(2, 2, None, or_fewer=False)
    backend.load(one_way(4), (0, 1, 2), {}, frozenset())
    yield backend
    backend.close()


def ask(backend, rank, function):
    return backend._ray.get(call_on(backend.actors[rank], function), timeout=60)


def send(backend, run, payloads):
    """From the first actor to the second. Returns how many of the messages went in calls."""

    def send_all(actor):
        actor._mailbox.begin(run)
        for payload in payloads:
            actor._mailbox.send(1, [payload])
        return len(actor._mailbox._calls)

    return ask(backend, 0, send_all)


def start_receiving(backend, run, count):
    def receive_all(actor):
        actor._mailbox.begin(run)
        return [bytes(actor._mailbox.receive(0)) for _ in range(count)]

    return call_on(backend.actors[1], receive_all)


def test_variables_of_any_type_and_length_come_back_aligned():
    types = map(np.dtype, (bool, np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, np.float32))
    variables = [Variable(n, f"v{n}", (99,), dtype, dtype) for n, dtype in enumerate(types)]
    message = {each: np.arange(3 * each.index).astype(each.storage) for each in reversed(variables)}
    decoded = Codec(variables).decode(memoryview(b"".join(Codec(variables).encode(message))))
    assert_same_bits(decoded, message)
    assert all(elements.flags.aligned for elements in decoded.values())


def test_a_sender_never_waits_and_its_messages_keep_their_order(backend):
    fits = mailbox._MAX_SLOT_BYTES - mailbox._TAG.size
    # The first is too large, so the third takes its slot. The last two find theirs full.
    payloads = [b"a" * (fits + 1), b"b" * fits, b"c", b"", b"e"]
    run = next(backend._runs)
    assert send(backend, run, payloads) == 3
    assert backend._ray.get(start_receiving(backend, run, 5), timeout=60) == payloads


def test_a_cancelled_run_stops_waiting_and_leaves_no_message_to_the_next(backend):
    ray, (first, second, third) = backend._ray, (next(backend._runs) for _ in range(3))
    waiting = start_receiving(backend, first, 1)
    assert not ray.wait([waiting], timeout=0.05)[0]
    ray.get(backend.actors[1].cancel.remote(first))
    with pytest.raises(mailbox.CancelledError):
        ray.get(waiting, timeout=60)
    assert send(backend, second, [b"stale"] * 3) == 1
    ray.get(backend.actors[1].cancel.remote(second))
    waiting = start_receiving(backend, third, 3)
    send(backend, third, [b"a", b"b", b"c"])
    assert ray.get(waiting, timeout=60) == [b"a", b"b", b"c"]
    assert ask(backend, 1, lambda actor: actor._mailbox._mail) == {}


def test_only_actors_that_exchange_get_channels_once_and_without_a_name_that_a_kill_would_leave(backend):
    def semaphores(_actor):
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/sem." in line]

    before = ask(backend, 0, semaphores)
    backend.load(one_way(10_000), (0, 1, 2), {}, frozenset())
    assert ask(backend, 0, semaphores) == before
    assert len(before) == 2 * mailbox._SLOTS
    assert all(line.endswith("(deleted)") for line in before)
