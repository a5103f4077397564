"""Checks docker/ without a Docker engine: `python scripts/check_docker.py [DOCKER-COMPOSE]`.

docker-compose validates the compose file. Then the services' commands run with this Python's ipusim and Ray, the
image's variables and its user's number, in Linux namespaces that have no route out and that end with the check.
"""

import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPOSE_FILE = ROOT / "docker" / "compose.yaml"
# Reserved for documentation. Ray would swap a loopback address for another.
ADDRESS = "192.0.2.1"
SECONDS = 300


def require(condition: object, otherwise: str) -> None:
    if not condition:
        sys.exit(f"docker/: {otherwise}")


def validated_services(compose: str) -> dict:
    command = [compose, "--file", COMPOSE_FILE, "config", "--format", "json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    untokened = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    require(untokened.returncode and "RAY_AUTH_TOKEN" in untokened.stderr, f"no token is asked for {untokened.stderr}")
    text = subprocess.check_output(command, env=environment | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}, text=True)
    config = json.loads(text.replace("$$", "$"))
    require(all(network.get("internal") for network in config["networks"].values()), "a network has a route out")
    for name, service in config["services"].items():
        require(service["environment"]["RAY_AUTH_MODE"] == "token", f"{name} takes connections without a token")
        require(not service.keys() & {"ports", "network_mode", "user"}, f"{name} has ports, a network or a user")
    return config["services"]


def instructions(word: str) -> list[str]:
    text = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{word} (.*)", text, re.MULTILINE)


def run_services(services: dict, folder: Path) -> None:
    """Runs as the first process of new namespaces, so that all else ends when it does."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} head {os.uname().nodename}\n")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    (user,) = instructions("USER")
    image = dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))
    image |= {"PATH": f"{folder}:{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": str(ROOT)}
    image |= {"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONUNBUFFERED": "1"}
    # This checkout stands in for the one that the image installs.
    (folder / "ipusim").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m ipusim "$@"\n')
    (folder / "ipusim").chmod(0o755)
    for line in instructions("RUN"):
        if not line.startswith(("pip ", "useradd ")):
            subprocess.run(line, shell=True, cwd=folder, check=True)

    def start(name: str, command: list[str], **keywords: object) -> subprocess.Popen:
        environment = image | services[name]["environment"] | keywords.pop("env", {})
        as_user = ["unshare", f"--map-user={user}", f"--map-group={user}"]
        return subprocess.Popen([*as_user, *command], cwd=folder, env=environment, text=True, **keywords)

    # One by one, since Ray gives a node only 30 seconds to start.
    nodes = []
    for name in ["head", *["worker"] * services["worker"]["deploy"]["replicas"]]:
        nodes.append(start(name, services[name]["command"], stdout=subprocess.PIPE))
        require(any("runtime started" in line for line in nodes[-1].stdout), f"the {name} did not start")
    _, *health_check = services["head"]["healthcheck"]["test"]
    require(start("head", health_check).wait() == 0, "the head is not healthy")
    words = [*services["job"]["command"], "--outputs"]
    job = start("job", [*services["job"]["entrypoint"], *words, "cluster.npz"], stdout=subprocess.DEVNULL)
    require(job.wait() == 0, "the job failed")
    local = [word for word in words if word not in ("--actors", words[words.index("--actors") + 1])]
    start("job", ["ipusim", *local, "local.npz"], stdout=subprocess.DEVNULL).wait()
    require((folder / "cluster.npz").read_bytes() == (folder / "local.npz").read_bytes(), "the job's bits differ")
    stranger = start("job", health_check, env={"RAY_AUTH_TOKEN": "wrong"}, stderr=subprocess.DEVNULL)
    require(stranger.wait() != 0, "the head answers to a wrong token")


def main(compose: str = "docker-compose") -> None:
    started, services = time.monotonic(), validated_services(compose)
    require(int(*instructions("USER")) > 0, "the image runs as root")
    for line in instructions("COPY"):
        require(all((ROOT / source).exists() for source in line.split()[:-1]), f"COPY {line} has a missing source")
    # Under /tmp, since a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as folder:
        apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        inside = subprocess.run(
            [*apart, sys.executable, __file__, "--inside", folder],
            input=json.dumps(services).encode(),
            timeout=SECONDS,
            check=False,
        )
    require(inside.returncode == 0, "its commands failed")
    print(f"docker/: the compose file is valid, and its job gave the local bits ({time.monotonic() - started:.0f} s)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        require(os.getpid() == 1, "--inside is for the script's own use")
        run_services(json.load(sys.stdin), Path(sys.argv[2]))
    else:
        main(*sys.argv[1:])
