"""A script that checks that a Ray cluster can be joined: `python -P probe.py ADDRESS SECONDS`.

`ray.init` retries a bad address for minutes, in native code that cannot be interrupted; a process can be. The last line
printed is the cluster's address (exit status 0) or the reason against it. SIGALRM ends it if there is no answer.
"""

import signal
import socket
import sys

from ipusim.runtime.ray import internals


def _probe(address: str, seconds: int) -> str:
    import ray  # noqa: F401  Before the clock starts.

    signal.alarm(seconds)
    if address == "auto":
        address = internals.address_of_auto()
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port))).close()
    client = internals.cluster_client(address)
    signal.alarm(seconds)
    try:
        internals.find_own_node(client, seconds // 2)
    except RuntimeError as error:
        raise RuntimeError("none of its nodes runs on this machine; run ipusim on one of them") from error
    return address


if __name__ == "__main__":
    try:
        print(_probe(sys.argv[1], int(sys.argv[2])))
    except Exception as error:  # noqa: BLE001
        print(" ".join(str(error).split()))
        sys.exit(1)
