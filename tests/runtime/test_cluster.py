"""Runs, errors and faults on one real cluster: a head, and two nodes of two CPUs each."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli import main
from ipusim.runtime import recovery
from ipusim.runtime.ray import backend as ray_backend
from ipusim.runtime.ray import nodes as ray_nodes
from ipusim.runtime.ray.connection import connect
from ipusim.runtime.ray.internals import call_on
from support.cluster import kill_tree, started_cluster
from support.models import minilm, minilm_inputs
from support.running import assert_same_bits
from support.training import EVERY_KIND_OF_STATE, batch, dropout_net

ROOT = Path(ipusim.__file__).parents[1]
SMALL = {"tiles": 6, "spread": True}


@pytest.fixture(scope="module")
def cluster():
    with started_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.nodes = [cluster.add_node(2), cluster.add_node(2)]
        for name, value in cluster.credentials.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture
def remote(cluster):
    """A session's keywords. The connection stays open, which saves a rebuilt session the time to join again."""
    with connect(cluster.address):
        yield {"backend": "ray", "address": cluster.address}


class Saboteur:
    """A progress function that does harm when a task is reported."""

    def __init__(self):
        self.plans, self.tasks = [], []

    def __call__(self, task, done, total):
        self.tasks.append((task, total))
        if self.plans and self.plans[0][0] == task and done < total:
            self.plans.pop(0)[1]()


def an_actor(cluster):
    """The newest, since older releases of Ray leave a suspended one behind when it is replaced."""
    actors = (actor for actors in cluster.actors().values() for actor in actors)
    return max(actors, key=lambda actor: actor.create_time())


def random_walk(graph):
    """Each run takes as many trips as it is told to, each with an exchange, and moves a variable that persists."""
    place, left = graph.variable(60, name="place", initial=np.arange(60)), graph.input("trips", (), "int32")
    goes_on = ipusim.ops.map(lambda left: left > 0, left)
    with graph.record() as body:
        graph.add(ipusim.Copy(ipusim.ops.map(lambda a, b: ipusim.expr.sin(a) + b / 2, place[::-1], place), place))
        ipusim.ops.map(lambda left: left - 1, left, out=left)
        ipusim.ops.map(lambda left: left > 0, left, out=goes_on)
    graph.add(ipusim.RepeatWhile(goes_on, body))
    graph.output("place", place)


def trips(count):
    return {"trips": np.int32(count)}


@pytest.mark.thorough
def test_minilm_gives_the_local_bits_on_four_actors_that_share_its_data(cluster, tmp_path, monkeypatch, capsys):
    feeds, held_bytes, seen = minilm_inputs(2, 16), [], {}
    np.savez(tmp_path / "in.npz", **feeds)
    run = ray_backend.RayBackend.run

    def run_and_look(backend, *arguments):
        results = run(backend, *arguments)
        held_bytes.extend(backend._ray.get([actor.held_bytes.remote() for actor in backend.actors]))
        listening = [call_on(actor, lambda actor: list(actor._mailbox._readers)) for actor in backend.actors]
        seen.update(channels=backend._ray.get(listening))
        seen.update(cluster.actors(), free=backend._ray.available_resources().get("CPU", 0))
        return results

    monkeypatch.setattr(ray_backend.RayBackend, "run", run_and_look)
    files = [str(minilm()), "--inputs", str(tmp_path / "in.npz"), "--outputs", str(tmp_path / "out.npz")]
    assert main(["run", *files, "--json", "--backend", "ray", "--address", cluster.address, "--actors", "4"]) == 0
    local = ipusim.Session(minilm())
    assert_same_bits(dict(np.load(tmp_path / "out.npz")), local.run(feeds))
    assert json.loads(capsys.readouterr().out) == local.profile.summary()
    assert [len(seen[node]) for node in cluster.nodes] == [2, 2]
    assert seen["free"] == 0
    assert seen["channels"] == [[1], [0], [3], [2]]
    assert sum(held_bytes) > 85e6
    assert max(held_bytes) <= 0.35 * sum(held_bytes)


def test_a_session_on_the_programs_own_ray_keeps_off_a_head_without_cpus(cluster, remote):
    """Left to itself Ray picks nodes at random, which with fewer actors would often pass."""
    with ipusim.Session(random_walk, backend="ray", actors=6, **SMALL) as session:
        session.load()
        assert {node: len(actors) for node, actors in cluster.actors().items()} == dict.fromkeys(cluster.nodes, 3)


@pytest.mark.thorough
@pytest.mark.parametrize("is_named", [True, False])
def test_a_sweep_keeps_off_a_head_without_cpus_and_needs_no_cpu_for_each_actor(cluster, remote, is_named):
    def name_the_node(graph):
        time.sleep(0.3)
        raise ipusim.Error(str(os.getppid()))

    address = cluster.address if is_named else None
    rows = ipusim.sweep(name_the_node, {"tiles": range(1, 13)}, backend="ray", actors=5, address=address)
    assert {int(row["message"]) for row in rows} <= set(cluster.nodes)


JOB = """
import os, sys, ipusim

def show_variables(graph):
    raise ipusim.Error(f"{os.environ['OMP_NUM_THREADS']} {os.environ['JOBS_OWN']} {os.getppid()}")

print(ipusim.sweep(show_variables, {"tiles": [2]}, backend="ray", address=sys.argv[1])[0]["message"])
"""


@pytest.mark.thorough
def test_a_ray_job_may_set_the_variables_that_our_actors_set(cluster):
    # This is how `ray job submit` hands its runtime environment to the driver.
    job = {"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "3", "JOBS_OWN": "kept"}}}
    environment = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
    command = [sys.executable, "-c", JOB, cluster.address]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.stderr == ""
    assert result.stdout in {f"1 kept {node}\n" for node in cluster.nodes}


def test_too_few_cpus_are_an_error_that_counts_them(remote, monkeypatch):
    monkeypatch.setattr(ray_nodes, "_ROOM_SECONDS", 1)
    with pytest.raises(ipusim.Error, match=r"6 actor.* after 1 seconds .* of 4 on 3 node") as caught:
        ipusim.Session(random_walk, actors=6, **SMALL, **remote).load()
    assert caught.type is ipusim.Error
    assert {group["state"] for group in sys.modules["ray"].util.placement_group_table().values()} == {"REMOVED"}


def test_a_node_without_ipusim_or_with_another_is_named(cluster, remote, tmp_path):
    shutil.copytree(ROOT / "ipusim", tmp_path / "other" / "ipusim", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "other" / "ipusim" / "scheduler" / "loop.py").open("a") as file:
        file.write("EDITED = True\n")
    ray = sys.modules["ray"]
    elsewhere = ray.util.placement_group([{"CPU": 2}] * 2)
    assert elsewhere.wait(60)
    # The nodes share this machine's files, so this one is told what to find as each of its processes starts.
    node = cluster.add_node(1, PYTHONPATH=str(tmp_path))
    try:
        for setup, found in [
            ("sys.modules['ipusim'] = None", r"cannot import ipusim \(ModuleNotFoundError"),
            (
                f"sys.path.insert(0, {str(tmp_path / 'other')!r}); import ipusim",
                r"has ipusim \w{12} .* but this process has",
            ),
        ]:
            (tmp_path / "sitecustomize.py").write_text(f"import sys; {setup}")
            with pytest.raises(ipusim.Error, match=f"the Ray node 127.0.0.1 {found}"):
                ipusim.Session(random_walk, actors=1, **SMALL, **remote).load()
            with pytest.raises(ipusim.Error, match=f"the Ray node 127.0.0.1 {found}"):
                ipusim.sweep("example:logsumexp", {"tiles": [2]}, **remote)
    finally:
        kill_tree(node)
        ray.util.remove_placement_group(elsewhere)
        while sum(node["Alive"] for node in ray.nodes()) > 3:
            time.sleep(0.05)


@pytest.mark.thorough
def test_on_the_programs_own_ray_the_actors_of_a_dead_node_keep_off_the_head_too(cluster, remote):
    node, calm = cluster.add_node(1), ipusim.Session(random_walk, **SMALL)
    with ipusim.Session(random_walk, backend="ray", actors=3, **SMALL) as session:
        assert_same_bits(session.run(trips(3)), calm.run(trips(3)))
        assert node in cluster.actors()
        kill_tree(node)
        assert_same_bits(session.run(trips(3)), calm.run(trips(3)))
        assert cluster.actors().keys() <= set(cluster.nodes)


def test_a_node_that_dies_in_a_run_changes_no_bit(cluster, remote, caplog):
    node, saboteur = cluster.add_node(1), Saboteur()
    calm = ipusim.Session(random_walk, **SMALL)
    with ipusim.Session(random_walk, progress=saboteur, **SMALL, **remote) as session:
        assert_same_bits(session.run(trips(3)), calm.run(trips(3)))
        assert {node: len(actors) for node, actors in cluster.actors().items()} == dict.fromkeys(
            [*cluster.nodes, node], 1
        )
        saboteur.plans = [("Running", lambda: kill_tree(node))]
        assert_same_bits(session.run(trips(300)), calm.run(trips(300)))
        assert not saboteur.plans
        assert session.profile.summary() == calm.profile.summary()
        # Ray spreads them only as far as its count of free CPUs has caught up with the loss.
        assert cluster.actors().keys() <= set(cluster.nodes)
        assert sum(map(len, cluster.actors().values())) >= 2
    assert "Tiles were lost because a Ray actor or its node died" in caplog.text


@pytest.mark.thorough
def test_training_outlives_an_actor_that_dies_between_steps(cluster, remote, monkeypatch):
    saboteur, (inputs, labels) = Saboteur(), batch(0)
    monkeypatch.setattr(recovery, "_JOURNAL_BYTES", 3 * (inputs["x"].nbytes + labels.nbytes))
    monkeypatch.setattr(recovery, "_JOURNAL_SECONDS", 1000)
    calm = ipusim.TrainingSession(dropout_net(), **EVERY_KIND_OF_STATE)
    with ipusim.TrainingSession(dropout_net(), progress=saboteur, **EVERY_KIND_OF_STATE, **remote) as session:
        for step in range(8):
            if step == 5:
                an_actor(cluster).kill()
            assert session.step(*batch(step)) == calm.step(*batch(step))
        # Only the runs since the last copy of the state.
        assert {total for task, total in saboteur.tasks if task == "Repeating lost runs"} == {2}
        assert_same_bits(session.weights(), calm.weights())


@pytest.mark.thorough
def test_repeated_losses_are_an_error_and_the_state_outlives_that_too(cluster, remote, monkeypatch, caplog):
    saboteur, calm = Saboteur(), ipusim.Session(random_walk, **SMALL)
    with ipusim.Session(random_walk, actors=1, progress=saboteur, **SMALL, **remote) as session:
        assert_same_bits(session.run(trips(2)), calm.run(trips(2)))
        monkeypatch.setattr(ray_backend, "_SILENT_SECONDS", 2)
        an_actor(cluster).suspend()
        saboteur.plans = [
            (task, lambda: an_actor(cluster).kill()) for task in ("Repeating lost runs", "Loading weights")
        ]
        with pytest.raises(ipusim.RunError, match="lost 3 times in a row, the last time because a Ray actor"):
            session.run(trips(2))
        assert "gave no answer for 2 seconds" in caplog.text
        assert_same_bits(session.run(trips(2)), calm.run(trips(2)))


MEASURE = """
import re, sys, numpy, ipusim
from pathlib import Path
from ipusim.runtime.ray.connection import connect

def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path(f"/proc/{process}/status").read_text())[1])

options = {"tiles": 8, "allow_oom": True, "backend": "ray", "address": sys.argv[2], "actors": 2}
with connect(sys.argv[2]), ipusim.Session(sys.argv[1], **options) as session:
    before = peak_bytes("self")
    y = session.run({"x": numpy.ones((1, 1024), "float32")})["y"]
    print(before, y.min(), y.max(), flush=True)
    input()
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_process_holds_all_of_a_models_external_data(cluster, tmp_path):
    layers, size = 96, 1024
    names = ["x", *(f"h{layer}" for layer in range(layers - 1)), "y"]
    nodes = " ".join(f"{names[layer + 1]} = MatMul({names[layer]}, w{layer})" for layer in range(layers))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[1, {size}] x) => (float[1, {size}] y) {{ {nodes} }}'
    )
    # All the weights are read from the same bytes, to spare the disk.
    np.full((size, size), 1 / size, np.float32).tofile(tmp_path / "data")
    for layer in range(layers):
        weight = model.graph.initializer.add(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=[size, size])
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    command = [sys.executable, "-c", MEASURE, tmp_path / "model.onnx", cluster.address]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        idle_bytes, least, most = map(float, driver.stdout.readline().split())
        actors = [actor for actors in cluster.actors().values() for actor in actors]
        peaks = [peak_bytes(pid) for pid in (driver.pid, *cluster.nodes, *(actor.pid for actor in actors))]
        driver.communicate("\n")
    weights_bytes = 4 * layers * size**2
    assert (least, most, len(actors)) == (1, 1, 2)
    # Beyond what the driver took when it had only imported its libraries.
    assert peaks[0] - idle_bytes < weights_bytes / 2
    assert max(peaks) - idle_bytes < weights_bytes * 0.8


def peak_bytes(pid):
    (line,) = (line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])
