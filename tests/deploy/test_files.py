"""Each deployment file, checked by its own tool and against what rollq accepts."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import redis
from mlflow import environment_variables
from ruamel.yaml import YAML

from rollq.cli.doctor import examine
from rollq.workers.settings import Settings
from tests.commands import parse
from tests.deploy.files import DEPLOY, PASSWORDS, ROOT, SECRETS, compose, output
from tests.processes.ports import free_port
from tests.processes.services import running, tool, wait_until

pytestmark = pytest.mark.deploy

FILES = [file for file in DEPLOY.rglob("*") if file.is_file() and file.name != ".env"]


def manifests():
    text = output(tool("kubectl"), "kustomize", DEPLOY / "kubernetes")
    return list(YAML(typ="safe").load_all(text))


def test_every_variable_is_one_that_rollq_or_mlflow_reads():
    text = "".join(file.read_text() for file in (*FILES, ROOT / "docs/deploying.md"))
    ours = set(re.findall(r'"(ROLLQ_\w+)"', (ROOT / "workers/settings.py").read_text()))
    assert set(re.findall(r"\bROLLQ_\w+", text)) == ours
    # Options of its server are read from variables too.
    server = (Path(environment_variables.__file__).parent / "cli/__init__.py").read_text()
    known = {*vars(environment_variables), *re.findall(r'envvar="(\w+)"', server), *SECRETS}
    assert set(re.findall(r"\bMLFLOW_\w+", text)) <= known


def test_compose_needs_every_password_publishes_only_to_loopback_and_runs_nothing_as_root():
    for name in SECRETS:
        with pytest.raises(AssertionError, match=name):
            compose(PASSWORDS | {name: ""})
    services = compose()["services"]
    assert [port["host_ip"] for s in services.values() for port in s.get("ports", ())] == [
        "127.0.0.1"
    ]
    assert not {service["user"] for service in services.values()} & {"0", "root"}
    assert "only-for-tests" not in json.dumps([service["command"] for service in services.values()])
    ours = [s for s in services.values() if s["image"] == "rollq" and not s["entrypoint"]]
    workers = [(s, values) for s in ours if "stages" in (values := parse(s["command"]))]
    assert sorted(values["stages"] for _, values in workers) == [
        "generate",
        "logprob",
        "reward",
        "update",
    ]
    for service, values in workers:
        assert str(values["health_file"]) in service["healthcheck"]["test"][1]
        assert service["stop_grace_period"] == "10m0s"


def test_compose_builds_each_of_its_images_once_and_never_pulls_one_of_that_name():
    ours = [s for s in compose()["services"].values() if s["image"].startswith("rollq")]
    assert sorted(s["image"] for s in ours if "build" in s) == ["rollq", "rollq-mlflow"]
    assert {service.get("pull_policy") for service in ours} == {"never"}


def test_the_sandboxs_file_loosens_only_the_workers_that_run_a_models_code():
    before = compose()["services"]
    after = compose(files=("compose.yaml", "compose.sandbox.yaml"))["services"]
    assert {name for name in after if after[name] != before[name]} == {"generate", "reward"}
    for name in ("generate", "reward"):
        assert {"no-new-privileges:true", "seccomp=unconfined"} < set(after[name]["security_opt"])
        assert after[name]["cap_drop"] == ["ALL"]


def test_the_dockerfile_copies_what_the_package_needs_and_ends_as_a_user():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    stages = dict(re.findall(r"^FROM base AS (\w+)\n(.*?)(?=^FROM|\Z)", text, re.M | re.S))
    assert set(stages) == {
        s["build"]["target"] for s in compose()["services"].values() if "build" in s
    }
    assert all(re.findall(r"^USER (\S+)", stage, re.M) == ["10001"] for stage in stages.values())
    for script in re.findall(r"^RUN (.*)", text, re.M):
        output(tool("shellcheck"), "--shell=sh", "-", input=script)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert set(re.search(r"ARG EXTRAS=(\S+)", text)[1].split(",")) <= set(extras)
    assert parse(json.loads(re.search(r"^CMD (.*)", text, re.M)[1]))["ranks"] == 1
    links = {f"!{link.readlink().name}" for link in (ROOT / "rollq").iterdir() if link.is_symlink()}
    assert links < set((ROOT / ".dockerignore").read_text().split())


@contextlib.contextmanager
def api_server(folder):
    """With no nodes. It validates, and applies the namespace's Pod Security level."""
    etcd, peers, port = free_port(), free_port(), free_port()
    output("openssl", "genrsa", "-out", folder / "key", 2048)
    (folder / "tokens").write_text("test-token,test,1,system:masters")
    store = [tool("etcd"), f"--listen-peer-urls=http://127.0.0.1:{peers}"]
    store += [f"--{kind}-client-urls=http://127.0.0.1:{etcd}" for kind in ("listen", "advertise")]
    server = [tool("kube-apiserver"), f"--etcd-servers=http://127.0.0.1:{etcd}", "--cert-dir=."]
    server += ["--bind-address=127.0.0.1", f"--secure-port={port}", "--token-auth-file=tokens"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]
    kubectl = [tool("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=test-token"]
    kubectl += ["--kubeconfig=/dev/null", "--insecure-skip-tls-verify", f"--cache-dir={folder}"]
    with (folder / "log").open("w") as log:
        quietly = {"cwd": folder, "stdout": log, "stderr": log}
        with running(store, **quietly), running(server, **quietly):
            wait_until(
                lambda: (
                    subprocess.run([*kubectl, "get", "--raw=/readyz"], **quietly).returncode == 0
                )
            )
            yield kubectl


def test_a_real_api_server_takes_the_manifests_at_the_restricted_level(tmp_path):
    with api_server(tmp_path) as kubectl:
        apply = [*kubectl, "apply", "--validate=strict", "--warnings-as-errors"]
        assert output(*apply, "--kustomize", DEPLOY / "kubernetes").count("created") == 8
        deployment = json.dumps(next(m for m in manifests() if m["kind"] == "Deployment"))
        for right, wrong in (("livenessProbe", "lifeProbe"), ('NonRoot": true', 'NonRoot": false')):
            with pytest.raises(AssertionError, match=r"lifeProbe|PodSecurity"):
                output(*apply, "--filename=-", input=deployment.replace(right, wrong))


def test_the_pods_serve_every_stage_and_their_probes_see_a_worker_that_has_stopped(tmp_path):
    served, alive = [], tmp_path / "alive"
    for pod in (m["spec"]["template"]["spec"] for m in manifests() if m["kind"] == "Deployment"):
        (container,) = pod["containers"]
        values = parse(container["args"])
        served += values["stages"].split(",")
        assert values["ranks"] == container["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
        assert pod["terminationGracePeriodSeconds"] >= 600
        assert pod["shareProcessNamespace"]
        assert "ephemeral-storage" in container["resources"]["requests"]
        for kind in ("readinessProbe", "livenessProbe"):
            probe = container[kind]["exec"]["command"]
            probe = [part.replace(str(values["health_file"]), str(alive)) for part in probe]
            alive.touch()
            assert subprocess.run(probe).returncode == 0
            os.utime(alive, (0, 0))
            assert subprocess.run(probe).returncode == 1
    assert sorted(served) == ["generate", "logprob", "reward", "update"]


@pytest.mark.parametrize("origin", ["redis.conf", "kubernetes"])
def test_redis_wants_its_password_and_satisfies_the_doctor(tmp_path, origin):
    port, site = free_port(), tmp_path / "rollq-site.conf"
    here = f"dir {tmp_path}\nbind 127.0.0.1\nport {port}"
    if origin == "kubernetes":
        pod = next(m for m in manifests() if m["kind"] == "StatefulSet")["spec"]["template"]["spec"]
        command = [part.replace("dir /data", here) for part in pod["containers"][0]["command"]]
    else:
        text = (DEPLOY / origin).read_text().replace("dir /data", here)
        (tmp_path / origin).write_text(text.replace("/etc/redis", str(tmp_path)))
        command = [tool("redis-server"), tmp_path / origin]
    path = {"PATH": f"{Path(tool('redis-server')).parent}:{os.environ['PATH']}"}
    with running(command, path) as without_password:
        assert without_password.wait(30) != 0
    site.write_text("requirepass only-for-tests")
    with running(command, path | {"REDIS_PASSWORD": "only-for-tests"}):

        def refuses():
            with pytest.raises(redis.ConnectionError) as error:
                redis.Redis("127.0.0.1", port).ping()
            return error.type is redis.AuthenticationError

        wait_until(refuses)
        settings = Settings.from_environment(f"redis://:only-for-tests@127.0.0.1:{port}/0")
        assert [f.level for f in examine(settings) if f.part == "redis"] == ["ok"]


def test_systemd_takes_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd")
    text = (DEPLOY / "rollq-worker@.service").read_text()
    unit = tmp_path / "rollq-worker@a.service"
    unit.write_text(text.replace("/opt/rollq/.venv", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr
    assert {"OOMPolicy=continue", "Restart=on-failure", "ProtectHome=read-only"} < set(text.split())
    defaults = dict(re.findall(r"(\w+)=(\S+)", re.search(r"^Environment=(.*)", text, re.M)[1]))
    command = re.sub(r"\$\{(\w+)\}", lambda m: defaults[m[1]], re.search("ExecStart=(.*)", text)[1])
    assert parse(shlex.split(command)[1:])["ranks"] == 1


@pytest.mark.parametrize(
    ("stages", "nodes", "expected"),
    [([], 1, (1, 1, 0)), (["update"], 1, (4, 1, 0)), (["update"], 2, (4, 2, 1))],
)
def test_the_slurm_script_starts_a_worker_that_rollq_accepts(tmp_path, stages, nodes, expected):
    srun = f'while [ "${{1#--}}" != "$1" ]; do echo "$1"; shift; done > {tmp_path}/srun-options\n'
    for name, script in {"srun": srun + 'SLURM_NODEID=1 exec "$@"', "rollq": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    environment |= {"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NUM_NODES": str(nodes)}
    environment["SLURM_CPUS_PER_TASK"] = "6"
    for name in ("ROLLQ_REDIS_URL", "ROLLQ_STORE", "MLFLOW_TRACKING_URI"):
        with pytest.raises(AssertionError, match=name):
            output(DEPLOY / "worker.sbatch", *stages, env=environment)
        environment[name] = "set"
    values = parse(output(DEPLOY / "worker.sbatch", *stages, env=environment).split())
    assert (values["ranks"], values["nodes"], values["node"]) == expected
    assert values["exit_when_idle"]
    assert "--cpus-per-task=6" in (tmp_path / "srun-options").read_text().split()


def test_scripts_the_workflow_and_the_hooks_are_valid_and_run_the_checks_of_ci(tmp_path):
    output(tool("shellcheck"), DEPLOY / "worker.sbatch", ROOT / ".ci/run", *ROOT.glob("ops/*.sh"))
    output(tool("actionlint"), workflow := ROOT / ".github/workflows/ci.yml")
    hooks = ROOT / ".pre-commit-config.yaml"
    output(
        tool("pre-commit"),
        "validate-config",
        hooks,
        env=os.environ | {"PRE_COMMIT_HOME": str(tmp_path)},
    )
    assert " .ci/run\n" in workflow.read_text()
    assert "entry: .ci/run\n" in hooks.read_text()
