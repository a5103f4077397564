"""Carries messages between actors: through one of Ray's channels where that is possible at once, or else in a call.

A channel is one slot of shared memory, from one actor to another on its node. None leads to another node, since Ray
would poll it with a whole core for as long as the sender lives. A message that is too large for its slot, or finds it
full, does not wait. So no program can deadlock, and a pipeline's first stage may run any distance ahead.
"""

import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ipusim.errors import RunError
from ipusim.runtime.ray.internals import ChannelReader, ChannelWriter
from ipusim.runtime.ray.messages import Pieces

# A sender's messages take turns in two channels, as an actor that swaps with another can be one message ahead of it.
_SLOTS = 2
# Ray frees a channel only with its actors, so each is made once, in a size that does not depend on the program.
_MAX_SLOT_BYTES = 4 << 20
_NODE_SLOTS_BYTES = 32 << 20
# Only actors whose ranks are this near get channels, or many actors would have thousands of tiny ones.
_REACH = 8
# Ray waits on a channel by spinning, which takes the core from others. After a moment we sleep between looks instead,
# for a share of the time waited so far.
_SPIN_MS = 1
_PAUSE_SHARE = 1 / 8
_MAX_PAUSE_SECONDS = 0.005
_CHECK_SECONDS = 1
_MAX_UNCHECKED = 1024
# A message starts with its run, and with how many that run has sent from the same sender to the same receiver.
_TAG = struct.Struct("2q")


class CancelledError(RunError):
    """A run was stopped because of a failure elsewhere."""


class Peer(NamedTuple):
    #: Its methods `connect` and `deliver` call those of its mailbox.
    actor: Any
    node: str


class Mailbox:
    """One thread sends and receives. Others may call `connect`, `deliver` and `cancel` meanwhile."""

    def __init__(self, rank: int, peers: Sequence[Peer]) -> None:
        self._rank, self._peers = rank, peers
        self._readers: dict[int, list[ChannelReader]] = {}
        self._writers: dict[int, list[ChannelWriter]] = {}
        self._arrived = threading.Condition()
        #: Messages by tag and sender. They arrive in any order.
        self._mail: dict[tuple[int, int, int], bytes] = {}
        self._cancelled_up_to = -1
        self.begin(-1)

    def listen_to(self, senders: Iterable[int]) -> None:
        """Opens channels from those senders that can have them, and have none yet."""
        import ray

        if sys.platform != "linux":  # Elsewhere a channel's semaphores would outlive it.
            return
        here = [rank for rank, peer in enumerate(self._peers) if peer.node == self._peers[self._rank].node]
        near = {rank for rank in here if 0 < abs(rank - self._rank) <= _REACH}
        for sender in near.intersection(senders) - self._readers.keys():
            size_bytes = min(_MAX_SLOT_BYTES, _NODE_SLOTS_BYTES // (len(here) * len(near) * _SLOTS))
            self._readers[sender] = readers = [ChannelReader(size_bytes) for _ in range(_SLOTS)]
            ray.get(self._peers[sender].actor.connect.remote(self._rank, [reader.writer for reader in readers]))

    def connect(self, receiver: int, writers: list[ChannelWriter]) -> None:
        for writer in writers:
            writer.open()
        self._writers[receiver] = writers

    def begin(self, run: int) -> None:
        """Each run has a higher number than the last."""
        self._run, self._sent, self._received = run, Counter[int](), Counter[int]()
        #: The calls that carry this run's messages, until they are known to have arrived.
        self._calls: list[Any] = []

    def send(self, receiver: int, pieces: Pieces) -> None:
        number, writers = self._sent[receiver], self._writers.get(receiver)
        self._sent[receiver] += 1
        data = b"".join([_TAG.pack(self._run, number), *pieces])
        if not (writers and writers[number % _SLOTS].offer(data)):
            self._calls.append(self._peers[receiver].actor.deliver.remote(self._rank, data))
            if len(self._calls) >= _MAX_UNCHECKED:
                self.check_calls(0)

    def deliver(self, sender: int, data: bytes) -> None:
        run, number = _TAG.unpack_from(data)
        with self._arrived:
            if not self.is_cancelled(run):
                self._mail[run, number, sender] = data
                self._arrived.notify()

    def receive(self, sender: int) -> memoryview:
        """Waits for a sender's next message."""
        number, readers = self._received[sender], self._readers.get(sender)
        self._received[sender] += 1
        key, start, spin_ms, checks = (self._run, number, sender), time.monotonic(), _SPIN_MS, 0
        while key not in self._mail:
            self.check_cancelled()
            # The slot may hold a later message, or one of a cancelled run.
            if readers and (data := readers[number % _SLOTS].take(spin_ms)):
                self.deliver(sender, data)
                continue
            waited, spin_ms = time.monotonic() - start, 0
            pause = min(waited * _PAUSE_SHARE, _MAX_PAUSE_SECONDS) if readers else _CHECK_SECONDS
            with self._arrived:
                self._arrived.wait_for(lambda: key in self._mail or self.is_cancelled(self._run), pause)
            if waited // _CHECK_SECONDS > checks:
                checks += 1
                self.check_calls(0)
        with self._arrived:
            self.check_cancelled()
            return memoryview(self._mail.pop(key))[_TAG.size :]

    def check_calls(self, seconds: float | None) -> None:
        """Raises if a message was lost on its way, since its receiver would wait for ever."""
        import ray

        if self._calls:
            arrived, self._calls = ray.wait(self._calls, num_returns=len(self._calls), timeout=seconds)
            ray.get(arrived)

    def cancel(self, run: int) -> None:
        """Drops the messages of a run and of those before it, also those that are yet to arrive."""
        with self._arrived:
            self._cancelled_up_to = max(run, self._cancelled_up_to)
            self._mail = {key: data for key, data in self._mail.items() if key[0] > run}
            self._arrived.notify()

    def is_cancelled(self, run: int) -> bool:
        return run <= self._cancelled_up_to

    def check_cancelled(self) -> None:
        if self.is_cancelled(self._run):
            raise CancelledError
