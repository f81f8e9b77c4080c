"""Redis with a password and TLS, secrets, and `rollq doctor`."""

import subprocess

import pytest
from kombu.exceptions import OperationalError
from mlflow.server.security_utils import INVALID_HOST_MSG

from rollq import InputError
from rollq.cli.doctor import examine
from rollq.schemas.findings import Finding
from rollq.schemas.redaction import redact
from rollq.workers.daemon.celery_app import create_app
from rollq.workers.faults import Outage
from rollq.workers.ledger.redis_ledger import RedisLedger
from rollq.workers.plan.adverts import Advert
from rollq.workers.settings import Settings
from tests.drivers import train
from tests.processes.ports import free_port
from tests.processes.scripted_server import scripted_server
from tests.processes.services import redis_server
from tests.tiny import write_job


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The port and certificate of a Redis for localhost that wants the password p@ss-word."""
    folder = tmp_path_factory.mktemp("tls")
    port = free_port()
    key = folder / "key.pem"
    certificate = folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    command += ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = ["--tls-port", port, "--tls-key-file", key, "--tls-cert-file", certificate]
    options += ["--tls-auth-clients", "no", "--bind", "127.0.0.1", "--requirepass", "p@ss-word"]
    with redis_server(*options):
        yield port, certificate


def send(url):
    app = create_app(url, None)
    app.conf.broker_transport_options["max_retries"] = 0  # Else a refusal takes seconds of retries.
    app.send_task("rollq.reward", queue="rollq.reward")


def test_ledger_and_celery_use_a_redis_with_tls_and_a_password(tls):
    url = "rediss://:p%40ss-word@localhost:{}/0?ssl_ca_certs={}".format(*tls)
    send(url)
    assert RedisLedger(url).board.count_messages(["rollq.reward"]) == [1]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("rediss://:p%40ss-word@localhost:{}/0", "certificate"),
        ("rediss://:p%40ss-word@127.0.0.1:{}/0?ssl_ca_certs={}", "certificate"),
        ("rediss://:wrong-word@localhost:{}/0?ssl_ca_certs={}", "password"),
    ],
    ids=["unknown issuer", "another host", "wrong password"],
)
def test_both_refuse_a_bad_certificate_or_password_without_showing_it(tls, template, cause):
    with pytest.raises(InputError, match=cause) as error:
        RedisLedger(template.format(*tls), keep_waiting=lambda: True)
    assert "-word" not in str(error.value)
    with pytest.raises(OperationalError, match=cause):
        send(template.format(*tls))


def test_a_word_in_the_address_of_an_absent_redis_is_no_bad_certificate(tmp_path):
    patience = iter([True])
    ledger = RedisLedger(f"unix://{tmp_path}/certificate", lambda: next(patience, False))
    with pytest.raises(Outage):
        ledger.live_workers()


def test_secrets_are_masked_in_urls_and_wherever_else_they_turn_up(monkeypatch):
    monkeypatch.setenv("ROLLQ_REDIS_URL", "redis://:p%40ss-word@host")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    text = "http://me:x@host:1/a, unix:///s?db=0&password=y and p@ss-word, hf_abcdefgh, http://host:1/a@b"
    expected = "http://me:***@host:1/a, unix:///s?db=0&password=*** and ***, ***, http://host:1/a@b"
    assert redact(text) == expected


def test_a_secret_in_a_rewards_error_is_not_stored(tmp_path, model, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-12345678")
    code = "import os\ndef share_of_a(**unused): raise ValueError(os.environ['JUDGE_API_KEY'])"
    state = train(write_job(tmp_path, model, code=code), expect="paused").state
    assert "ValueError: ***" in state.error
    assert "sk-1234" not in state.model_dump_json()


def test_doctor_says_what_to_change(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter22@127.0.0.1:{free_port()}")
    with redis_server("--appendonly", "no", "--maxmemory-policy", "allkeys-lru") as url:
        odd = Advert(worker="odd", stages=["reward"], store_id="other", versions={"torch": "0.1"})
        RedisLedger(url).roster.advertise(odd)
        findings = list(examine(Settings.from_environment(url, str(tmp_path))))
    text = "\n".join(finding.text for finding in findings if finding.level != "ok")
    for fix in (
        "maxmemory-policy noeviction",
        "appendonly yes",
        "MLFLOW_TRACKING_URI",
        "--stages generate,logprob,update",
        "odd uses another store",
        "odd has torch 0.1",
    ):
        assert fix in text
    assert "hunter22" not in text
    assert (findings[0].level, findings[0].part) == ("ok", "store")


def doctor_on_mlflow(url, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    findings = examine(Settings.from_environment(None, str(store)))
    return next(finding for finding in findings if finding.part == "mlflow")


def test_doctor_does_not_take_digits_in_mlflows_address_for_a_status(tmp_path, monkeypatch):
    finding = doctor_on_mlflow(f"http://127.0.0.1:{free_port()}/team-403", tmp_path, monkeypatch)
    assert finding.text.endswith("Start it, or correct MLFLOW_TRACKING_URI.")


@pytest.mark.parametrize(
    ("status", "reply", "fix"),
    [
        (403, INVALID_HOST_MSG, "--allowed-hosts"),
        (403, "Permission denied", "MLFLOW_TRACKING_PASSWORD"),
        (401, "You are not authenticated.", "MLFLOW_TRACKING_PASSWORD"),
        (404, "Not found", "MLFLOW_TRACKING_URI"),
    ],
)
def test_doctor_gives_the_fix_for_what_mlflow_refused(tmp_path, monkeypatch, status, reply, fix):
    with scripted_server(lambda request: (status, reply.encode(), {})) as server:
        finding = doctor_on_mlflow(server.url, tmp_path, monkeypatch)
    assert finding.level == "problem"
    assert fix in finding.text


def test_doctor_shows_what_each_worker_found_on_its_gpus(tmp_path, own_home, redis_url):
    works = Finding("ok", "cuda", "It computes.")
    fails = Finding("problem", "vllm", "Install it again.")
    for name, found in (("a", [works]), ("b", [works, fails]), ("c", [])):
        RedisLedger(redis_url).roster.advertise(
            Advert(worker=name, stages=["reward"], gpu_findings=found)
        )
    findings = examine(Settings.from_environment(redis_url, str(tmp_path)))
    assert [finding for finding in findings if finding.part in ("driver", "cuda", "vllm")] == [
        ("ok", "driver", "This machine: No GPU is visible, so it computes on the CPU."),
        ("ok", "cuda", "a, b: It computes."),
        ("problem", "vllm", "b: Install it again."),
    ]
