"""Each test runs a program with real Ray in a process of its own. A start is slow, so it serves several checks."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]
import pytest

import ipusim
from ipusim.errors import Error
from ipusim.runtime.ray.connection import connect
from support.cluster import SETTINGS, is_alive

PRELUDE = """
import faulthandler, json, os, signal, sys, threading, time
sys.path.insert(0, {root!r})
import ipusim
from ipusim.errors import Error, RunError
from ipusim.runtime.ray.connection import connect
assert "ray" not in sys.modules

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), handlers, sys.excepthook, faulthandler.is_enabled()

def actor():
    import ray

    @ray.remote(num_cpus=0, max_concurrency=2)
    class Actor:
        def call(self, function):
            print("noise from a worker")
            return function()

    return Actor.remote()

def on_actor(function):
    import ray
    worker = actor()
    return ray.get(worker.call.remote(function))

def blas_threads():
    import numpy, threadpoolctl
    return max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)

def refusal(address):
    try:
        with connect(address):
            raise AssertionError("connected")
    except Error as error:
        return error

def pause(message=None):
    print(json.dumps(message), flush=True)
    sys.stdin.readline()
"""


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Program:
    """A driver with its own temporary directory. Its `pause()` hands control to the test."""

    def __init__(self, folder: Path, source: str, variables: dict[str, str]) -> None:
        self.temp = Path(variables.get("TMPDIR", folder / "tmp"))
        self.temp.mkdir()
        self.errors = folder / "stderr"
        self.seen: set[psutil.Process] = set()
        # Workers must import the driver's ipusim, not one that happens to be in the working directory.
        (folder / "cwd").mkdir()
        (folder / "cwd" / "ipusim.py").write_text("raise ImportError('the wrong ipusim')")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        source = PRELUDE.format(root=str(Path(ipusim.__file__).parents[1])) + textwrap.dedent(source)
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", source],
                cwd=folder / "cwd",
                env=inherited | {"TMPDIR": str(self.temp)} | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
                # A test run in the background inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            )

    def descendants(self) -> list[psutil.Process]:
        found: list[psutil.Process] = psutil.Process(self.process.pid).children(recursive=True)
        self.seen.update(found)
        return found

    def server(self, name: str) -> psutil.Process | None:
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == name:
                    return process
        return None

    def paused(self) -> list[str]:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        assert line, self.errors.read_text()
        self.descendants()
        return json.loads(line) or []

    def resume(self) -> None:
        assert self.process.stdin is not None
        print(file=self.process.stdin, flush=True)

    def finish(self, status: int = 0) -> None:
        output, _ = self.process.communicate(timeout=90)
        assert (self.process.returncode, output) == (status, ""), self.errors.read_text()

    def leftovers(self) -> list[object]:
        return [*filter(is_alive, self.seen), *self.temp.iterdir(), *self.semaphores()]

    def semaphores(self) -> list[Path]:
        return [path for process in self.seen for path in Path("/dev/shm").glob(f"sem.???{process.pid}-*")]

    def assert_on_loopback(self) -> None:
        sockets = []
        for process in (psutil.Process(self.process.pid), *self.descendants()):
            with contextlib.suppress(psutil.NoSuchProcess):  # The worker of a finished actor may be just leaving.
                sockets += process.net_connections()
        assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) >= 4
        for end in (end for connection in sockets for end in (connection.laddr, connection.raddr) if end):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end


Launch = Callable[..., Program]


@pytest.fixture
def launch() -> Iterator[Launch]:
    with contextlib.ExitStack() as stack:

        def start(source: str, **variables: str) -> Program:
            # pytest's own folders have names too long for a socket's path.
            folder = Path(tempfile.mkdtemp(dir="/tmp"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            program = Program(folder, source, variables)
            stack.enter_context(program.process)
            stack.callback(program.process.kill)
            return program

        yield start


@pytest.fixture
def ray_home(tmp_path: Path) -> dict[str, str]:
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(tmp_path), "PYTHONUSERBASE": site.getuserbase()}


@pytest.fixture
def silent_address() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def closed_address() -> Iterator[str]:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_private_ray_is_shared_quiet_on_loopback_and_leaves_no_trace(
    launch: Launch, closed_address: str, tmp_path: Path
) -> None:
    program = launch(
        """
        signal.signal(signal.SIGTERM, lambda *_: None)
        before = state()
        first, second = connect(), connect()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        import ray
        assert state() == before

        # The raylet sends this once a node has four workers for each core, which would take long to start.
        advice = "WARNING: 8 PYTHON worker processes have been started"
        ray._private.utils.push_error_to_driver(ray._private.worker.global_worker, "worker_pool_large", advice)
        one, two = actor(), actor()
        ask = lambda function: ray.get(one.call.remote(function))
        assert ask(lambda: ray.get(two.call.remote(lambda: ipusim.__file__))) == ipusim.__file__
        assert ask(blas_threads) == 1
        assert ask(lambda: os.nice(0)) == os.nice(0)
        assert ask(lambda: ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN)
        pause()

        with connect(ray.get_runtime_context().gcs_address):
            assert os.environ["RAY_ADDRESS"] in str(refusal(os.environ["RAY_ADDRESS"]))
        os.kill(ray.get(two.call.remote(os.getpid)), signal.SIGKILL)
        pause()
        second.__exit__(None, None, None)
        assert not ray.is_initialized() and state() == before
        pause()

        try:
            with connect():
                assert on_actor(lambda: 7) == 7
                pause()
                raise KeyError
        except KeyError:
            assert state() == before
            pause()
        """,
        HOME=str(tmp_path),
        RAY_ADDRESS=closed_address,
        RAY_REDIS_ADDRESS=closed_address,
        RAY_AUTH_MODE="disabled",
        OPENBLAS_NUM_THREADS="2",
    )
    program.paused()
    program.assert_on_loopback()
    assert program.errors.read_text() == ""
    assert [folder.stat().st_mode & 0o777 for folder in program.temp.iterdir()] == [0o700]
    program.resume()
    program.paused()
    wait_until(lambda: "worker died" in program.errors.read_text())
    for is_running in (False, True, False):
        program.resume()
        program.paused()
        assert bool(program.leftovers()) == is_running
    program.finish()
    assert not list(tmp_path.iterdir())


def test_an_earlier_import_of_ray_stays_on_loopback_and_exit_ends_an_open_block(launch: Launch) -> None:
    program = launch(
        """
        import ray
        before = ray._private.ray_constants.ENABLE_RAY_CLUSTER
        block = connect()
        # Ray's processes die with the thread that started them, which must not be this one.
        thread = threading.Thread(target=block.__enter__)
        thread.start()
        thread.join()
        assert on_actor(ray.util.get_node_ip_address) == "127.0.0.1"
        assert ray._private.ray_constants.ENABLE_RAY_CLUSTER == before
        pause()
        """
    )
    program.paused()
    program.assert_on_loopback()
    program.finish()
    assert not program.leftovers()


# A running driver is sent SIGKILL in tests/cli/test_resuming.py.
@pytest.mark.parametrize(
    ("moment", "number"),
    [
        *(("starting", number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)),
        *(("running", number) for number in (signal.SIGINT, signal.SIGTERM)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_signal_leaves_nothing_behind(launch: Launch, number: signal.Signals, moment: str) -> None:
    program = launch(
        """
        with connect():
            import ray
            worker = actor()
            # As if the signal came before its writer had opened it.
            from ipusim.runtime.ray.internals import ChannelReader
            ray.get(worker.call.remote(lambda: setattr(sys, "channel", ChannelReader(1000))))
            busy = worker.call.remote(lambda: time.sleep(100))
            pause()
        """
    )
    if moment == "starting":
        wait_until(lambda: program.server("gcs_server" if number == signal.SIGTERM else "raylet"))
    else:
        program.paused()
        assert program.semaphores()
    os.killpg(program.process.pid, number)
    program.finish(-number)
    # Only after Ctrl-C does the driver live to wait for the clean-up.
    wait_until(lambda: not program.leftovers(), seconds=0 if number == signal.SIGINT else 10)


@pytest.mark.thorough
def test_a_killed_head_process_leaves_nothing_behind(launch: Launch) -> None:
    program = launch("with connect(): pause()")
    program.paused()
    (head,) = psutil.Process(program.process.pid).children()
    head.kill()
    program.finish()
    wait_until(lambda: not program.leftovers(), seconds=2)


def test_a_failed_start_names_its_cause(launch: Launch, tmp_path: Path) -> None:
    (tmp_path / "ray.py").write_text("raise ImportError('this Ray is broken')")
    program = launch(
        f"""
        sys.path.insert(0, {str(tmp_path)!r})
        error = refusal(None)
        assert isinstance(error, RunError) and "this Ray is broken" in str(error), error
        # Now only the head process finds the broken one.
        sys.path.pop(0)
        import ray
        sys.path.insert(0, {str(tmp_path)!r})
        error = refusal(None)
        assert isinstance(error, RunError) and "this Ray is broken" in str(error), error
        """
    )
    program.finish()
    assert not program.leftovers()


@pytest.mark.thorough
def test_a_named_cluster_is_joined_and_left_running(launch: Launch, tmp_path: Path) -> None:
    host = launch(
        """
        with connect():
            import ray
            pause([ray.get_runtime_context().gcs_address, on_actor(lambda: os.environ["RAY_AUTH_TOKEN"])])
            assert on_actor(lambda: 7) == 7
        """,
        # Too long for a socket's path.
        TMPDIR=str(tmp_path / ("long" * 25)),
    )
    address, token = host.paused()
    guest = launch(
        f"""
        before = state()
        with connect({address!r}):
            import ray
            assert on_actor(lambda: ipusim.__file__) == ipusim.__file__
            assert state() == before
        assert not ray.is_initialized() and state() == before
        os.environ["RAY_AUTH_TOKEN"] = "wrong"
        error = refusal({address!r})
        assert {address!r} in str(error) and "token" in str(error), error
        """,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=token,
    )
    guest.finish()
    host.finish()
    assert not host.leftovers()


def test_the_programs_own_ray_is_used_and_left_running(
    launch: Launch, ray_home: dict[str, str], closed_address: str
) -> None:
    program = launch(
        f"""
        # The private Ray's token must not linger, or the program's own would not start.
        with connect():
            pass
        import ray
        # Without a dashboard it serves only usage reports, and takes seconds to start.
        ray._private.node.Node.start_api_server = lambda *_, **__: None
        address = ray.init("local", num_cpus=0, include_dashboard=False).address_info["gcs_address"]
        for name in (None, "auto", address, address.replace("127.0.0.1", "localhost")):
            with connect(name):
                assert ray.get_runtime_context().gcs_address == address
        message = str(refusal({closed_address!r}))
        assert {closed_address!r} in message and address in message
        assert ray.get(ray.put(7)) == 7
        """,
        **ray_home,
        **SETTINGS,
    )
    program.finish()


def test_an_unreachable_address_is_named_in_seconds(launch: Launch, closed_address: str, silent_address: str) -> None:
    program = launch(
        f"""
        for address, cause in [({closed_address!r}, "refused"), ({silent_address!r}, "5 seconds")]:
            start = time.monotonic()
            error = refusal(address)
            assert type(error) is Error and address in str(error) and cause in str(error), error
            assert time.monotonic() - start < 20
        """
    )
    program.finish()


@pytest.mark.parametrize(
    "address", ["", "local", "localhost", ":6379", "localhost:x", "localhost:0", "localhost:70000", "ray://localhost:1"]
)
def test_a_malformed_address_is_named(address: str) -> None:
    with pytest.raises(Error, match=f"bad Ray address '{address}'"), connect(address):
        pass


@pytest.mark.parametrize("url", ["ray://localhost:1", "http://localhost:1"])
def test_a_url_is_told_what_to_use_instead(url: str, launch: Launch) -> None:
    with pytest.raises(Error, match=r"`ray job submit`.* HOST:PORT"), connect(url):
        pass
    launch('assert "in RAY_ADDRESS: ipusim joins a cluster from" in str(refusal("auto"))', RAY_ADDRESS=url).finish()


def test_rays_private_names_are_in_one_file() -> None:
    sources = [path for folder in ("runtime", "sweeps") for path in Path(ipusim.__path__[0], folder).rglob("*.py")]
    private = re.compile(r"\bray\._|__ray_|\b_client_job")
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]
