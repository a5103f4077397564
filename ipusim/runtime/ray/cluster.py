"""Joins a cluster that the user names."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ipusim.errors import Error
from ipusim.runtime.ray import driver
from ipusim.runtime.ray.processes import python_path, script

_ANSWER_SECONDS = 5


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    if address == "auto":
        _refuse_url(os.environ.get("RAY_ADDRESS", ""), " in RAY_ADDRESS")
    with contextlib.ExitStack() as stack:
        try:
            found = _probe(address)
            driver.import_ray()
            stack.enter_context(
                driver.attached(
                    found,
                    loopback=_is_loopback(split_address(found)[0]),
                    # The token may have been set, or changed, since Ray last read it.
                    environment=dict(os.environ),
                    # Serves nodes that share our files; the others need ipusim installed.
                    worker_path=[str(Path(__file__).parents[3])],
                )
            )
        except Exception as error:
            raise Error(f"cannot join the Ray cluster at {address}: {error}") from error
        yield


def _probe(address: str) -> str:
    """Return the HOST:PORT of the cluster at `address`, once it has answered."""
    probe = subprocess.run(
        script("probe.py", address, _ANSWER_SECONDS),
        env={**os.environ, "PYTHONPATH": python_path()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if probe.returncode == -signal.SIGALRM:
        raise TimeoutError(f"no answer from Ray in {_ANSWER_SECONDS} seconds")
    last_line = (probe.stdout or probe.stderr).strip().rpartition("\n")[2]
    if probe.returncode:
        raise ConnectionError(last_line)
    return last_line


def check_is_current(address: str) -> None:
    import ray

    if address == "auto":
        return
    current = ray.get_runtime_context().gcs_address
    (host, port), (current_host, current_port) = split_address(address), split_address(current)
    # To Ray, a loopback address also means this node's network address.
    hosts = _resolve(host)
    if _is_loopback(host):
        hosts.add(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    if port != current_port or not hosts & _resolve(current_host):
        raise Error(f"cannot join the Ray cluster at {address}: this process already uses the one at {current}")


def split_address(address: str) -> tuple[str, int]:
    _refuse_url(address)
    match = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise Error(f"bad Ray address {address!r}: expected HOST:PORT of the head node, as in 10.0.0.1:6379, or auto")
    return match[1].strip("[]"), int(match[2])


def _refuse_url(address: str, where: str = "") -> None:
    """Those of Ray Client and of the dashboard are the addresses that a cluster shows to the world outside."""
    if "://" in address:
        raise Error(
            f"bad Ray address {address!r}{where}: ipusim joins a cluster from one of its nodes, not through Ray Client "
            "or the dashboard. Run it on a node, for instance with `ray job submit`, and give the address auto, or "
            "HOST:PORT of the head node, whose port is usually 6379"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return {host}
