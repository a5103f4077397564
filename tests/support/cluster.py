"""A real Ray cluster of several nodes that stays on this machine. It lives in a process of its own: this file."""

import contextlib
import json
import os
import secrets
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
    "RAY_free_objects_period_milliseconds": "0",
    # A dead node is noticed in a second, instead of fifteen.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
}


class Cluster:
    """A head without CPUs, to which nodes are added. A driver needs `credentials` in its environment."""

    def __init__(self, process, credentials):
        self._process, self.credentials = process, credentials
        self.address = self._answer()

    def add_node(self, cpus, **variables):
        """Returns the process id of the node's raylet."""
        print(json.dumps([cpus, variables]), file=self._process.stdin, flush=True)
        return self._answer()

    def actors(self):
        """The processes of ipusim's actors, by their node's raylet."""
        found = {}
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::GroupActor"):
                    found.setdefault(process.ppid(), []).append(process)
        return found

    def _answer(self):
        return json.loads(self._process.stdout.readline())


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(pid):
    """As when a machine loses power: nothing says goodbye."""
    root = psutil.Process(pid)
    root.suspend()
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def started_cluster():
    credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # pytest's own folders have names too long for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # With this file in its home, Ray does not ask which cloud it is in.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= SETTINGS | credentials | {"HOME": folder, "RAY_TMPDIR": folder}
        with subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=environment | {"PYTHONUSERBASE": site.getuserbase()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            yield Cluster(process, credentials)


def _serve():
    """Until standard input closes."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from ray import cluster_utils
    from ray._private.node import Node

    # Without a dashboard it serves only usage reports, and takes seconds to start.
    Node.start_api_server = lambda *_, **__: None
    common = {"resources": {"TPU": 0}, "include_log_monitor": False, "dashboard_agent_listen_port": 0}
    cluster = cluster_utils.Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, **common)
        print(json.dumps(cluster.address), file=answers)
        for line in sys.stdin:
            cpus, variables = json.loads(line)
            node = cluster.add_node(num_cpus=cpus, env_vars=variables, **common)
            print(node.all_processes["raylet"][0].process.pid, file=answers)
    finally:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_tree(child.pid)
        os._exit(0)


if __name__ == "__main__":
    _serve()
