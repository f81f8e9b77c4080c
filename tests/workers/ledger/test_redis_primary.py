"""The ledger's client and Celery's on real servers: failovers, URLs and refusals."""

import contextlib
import itertools
import socket

import pytest
import redis
from kombu.exceptions import OperationalError

from rollq import InputError
from rollq.cli.doctor.queue import examine_redis
from rollq.schemas.redaction import passwords_in, redact
from rollq.workers.daemon.celery_app import create_app
from rollq.workers.faults import Outage
from rollq.workers.ledger import redis_primary
from rollq.workers.ledger.redis_connection import RedisConnection
from rollq.workers.ledger.redis_url import parse_redis_url
from tests.processes.moving_primary import moving_primary
from tests.processes.ports import free_port
from tests.processes.sentinels import NAME, PASSWORD, SENTINEL_PASSWORD, ReplicatedRedis, port_of
from tests.processes.services import redis_server, running_redis, wait_until

SET = "return redis.call('SET', KEYS[1], 1)"
WRITES = {
    "command": lambda client: client.set("key", 1),
    "script": lambda client: client.register_script(SET)(["key"]),
    "pipeline": lambda client: client.pipeline(transaction=False).set("key", 1).time().execute(),
    "transaction": lambda client: client.pipeline().set("key", 1).time().execute(),
    "script in a transaction": lambda client: client.pipeline().eval(SET, 1, "key").execute(),
}


def connect(url, waits=0):
    """Returns a connection that waits so many times in all."""
    asked = itertools.count()
    return RedisConnection(url, keep_waiting=lambda: next(asked) < waits)


def send(app):
    app.send_task("rollq.reward", queue="rollq.reward")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("rollq.workers.ledger.redis_connection.OUTAGE_WAIT_SECONDS", 0)


@pytest.fixture
def address():
    with moving_primary() as moving:
        yield moving


@pytest.fixture(scope="module")
def servers():
    with ReplicatedRedis() as replicated:
        yield replicated


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_that_a_former_primary_refuses_goes_to_the_new_one(address, write):
    connection = connect(address.url, waits=1)
    pool = connection.client.connection_pool
    for idle in [pool.get_connection() for _ in range(3)]:
        pool.release(idle)
    address.fail_over()
    connection.call(write, connection.client)
    assert address.new.get("key") == b"1"


def test_celery_sends_to_the_new_primary_after_one_refusal(address):
    app = create_app(address.url, None)
    send(app)
    address.fail_over()
    with pytest.raises(OperationalError, match="replica"):
        send(app)
    send(app)
    assert address.new.llen("rollq.reward") == 1


@pytest.mark.parametrize("query", ["", "?protocol=2"])
def test_a_replica_is_waited_on_and_never_read(address, query):
    address.demote()
    with pytest.raises(InputError, match="is a replica"):
        connect(address.url + query)
    connection = connect(address.url + query, waits=1)
    with pytest.raises(Outage, match="is a replica"):
        connection.call(connection.client.get, "key")
    address.fail_over()
    assert connection.call(connection.client.set, "key", 1)


@pytest.mark.parametrize("write", [WRITES["command"], WRITES["transaction"]])
def test_a_primary_with_too_few_replicas_to_write_is_an_outage(redis_url, write):
    connection = connect(redis_url)
    connection.client.config_set("min-replicas-to-write", 1)
    with pytest.raises(Outage, match="NOREPLICAS"):
        connection.call(write, connection.client)


@pytest.mark.parametrize(
    "template",
    [
        "redis://:p%40%3B%2F@127.0.0.1:{port}/3?socket_timeout=30&socket_keepalive=true",
        "redis://127.0.0.1:{port}?db=3&password=p%40%3B%2F&protocol=2&health_check_interval=9",
        "{socket}?db=3&username=default&password=p%40%3B%2F&socket_timeout=30&client_name=me",
    ],
)
def test_a_url_means_the_same_to_the_ledger_and_to_celery(template, monkeypatch, tmp_path):
    monkeypatch.setenv("CELERY_BROKER_URL", f"redis+socket://{tmp_path}/of-another-program")
    port = free_port()
    with redis_server("--port", port, "--bind", "127.0.0.1", "--requirepass", "p@;/") as local:
        url = template.format(port=port, socket=local)
        send(create_app(url, None))
        client = connect(url).client
        assert client.llen("rollq.reward") == 1
        assert list(client.info("keyspace")) == ["db3"]


def test_a_sentinel_url_has_hosts_a_name_a_database_and_two_logins():
    address = parse_redis_url(
        "rediss+sentinel://me:p%40ss@one,[::1]:7,[::2]/my%20pool/3"
        "?sentinel_username=you&sentinel_password=w%26rd&socket_timeout=30&ssl_ca_certs=/ca"
    )
    both = {"ssl": True, "ssl_ca_certs": "/ca", "socket_timeout": 30}
    assert address.sentinels == [("one", 26379), ("::1", 7), ("::2", 26379)]
    assert address.primary_name == "my pool"
    assert address.options == {"username": "me", "password": "p@ss", "db": 3, **both}
    assert address.sentinel_options == {"username": "you", "password": "w&rd", **both}
    assert parse_redis_url("redis+sentinel://:same@one/a").sentinel_options["password"] == "same"


def test_both_passwords_of_a_sentinel_url_are_secrets():
    url = "redis+sentinel://:{}@one:26379,two:26379/rollq?sentinel_password={}&db=1"
    whole = url.format("first-word", "second-word")
    assert redact(whole) == url.format("***", "***")
    assert passwords_in({"ROLLQ_REDIS_URL": whole}) == {"first-word", "second-word"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:secret@127.0.0.1?decode_responses=true", "the option 'decode_responses'"),
        ("redis://:secret@127.0.0.1?sentinel_password=secret", "the option 'sentinel_password'"),
        ("redis://:secret@127.0.0.1?socket_timeout=long", "malformed"),
        ("redis://:secret/secret@127.0.0.1", "malformed"),
        ("redis://:secret@127.0.0.1/db1", "malformed"),
        ("sentinel://:secret@127.0.0.1", r"malformed.*redis\+sentinel://"),
        ("redis+sentinel://:secret@127.0.0.1:26379", "sentinel monitor"),
        ("redis+sentinel://:secret/secret@127.0.0.1/rollq", "malformed"),
        ("redis+sentinel://:secret@127.0.0.1,/rollq", "malformed"),
        ("redis+sentinel://:secret@127.0.0.1/0/rollq", "malformed"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(InputError, match=cause) as error:
        parse_redis_url(url)
    assert "secret" not in str(error.value)


def test_a_sentinel_that_is_away_is_passed_over(servers):
    url = servers.url.replace("@", f"@127.0.0.1:{free_port()},").replace("?", "/2?")
    send(create_app(url, None))
    assert connect(url).client.llen("rollq.reward") == 1
    assert "db2" in servers.primary.info("keyspace")


def test_sentinels_that_are_all_away_are_waited_for():
    connection = connect(f"redis+sentinel://127.0.0.1:{free_port()}/{NAME}", waits=1)
    with pytest.raises(Outage, match=r"No Sentinel names a primary 'rollq'.*refused"):
        connection.call(connection.client.ping)


def test_a_mistake_about_sentinels_is_refused_and_not_waited_on(servers):
    sentinel = f"127.0.0.1:{port_of(servers.sentinels[0])}"
    primary = f"127.0.0.1:{port_of(servers.primary)}"
    for url, cause in (
        (servers.url.replace(f"/{NAME}", "/other"), r"monitors only \['rollq'\]"),
        (servers.url.replace(SENTINEL_PASSWORD, "wrong-for-tests"), "sentinel_password"),
        (servers.url.replace(PASSWORD, "wrong-for-tests"), "invalid username-password"),
        (servers.url.replace("?", "/99?"), "DB index is out of range"),
        (f"redis://:{SENTINEL_PASSWORD}@{sentinel}", "It is a Sentinel"),
        (f"redis://:{SENTINEL_PASSWORD}@{sentinel}/1", "It is a Sentinel"),
        (f"redis+sentinel://:{PASSWORD}@{primary}/{NAME}", "Correct the addresses"),
    ):
        with pytest.raises(InputError, match=cause) as error:
            connect(url, waits=1)
        assert "for-tests" not in str(error.value)


def port_for_a_cluster():
    """Returns a free port, if that of the cluster's bus, 10,000 above it, is free too."""
    port = free_port()
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port + 10_000)):
        return port
    return None


@pytest.mark.parametrize("query", ["", "?protocol=2", "?db=1"])
def test_a_cluster_is_refused_by_name_even_if_it_starts_after_the_worker(tmp_path_factory, query):
    folder = tmp_path_factory.mktemp("r")
    connection = connect(f"unix://{folder}/redis.sock{query}", waits=9)
    options = ["--cluster-enabled", "yes", "--bind", "127.0.0.1"]
    with running_redis(folder, *options, "--port", wait_until(port_for_a_cluster)) as url:
        with pytest.raises(InputError, match="Redis Cluster"):
            connection.call(connection.client.ping)
        with pytest.raises(InputError, match="Redis Cluster"):
            examine_redis(url + query)


@pytest.mark.parametrize("options", [(), ("--rename-command", "HELLO", "")], ids=["6", "5"])
def test_too_old_a_redis_is_refused_by_its_version(monkeypatch, options):
    with redis_server(*options) as url:
        connect(url)
        monkeypatch.setattr(redis_primary, "LOWEST_VERSION", (99, 1))
        with pytest.raises(InputError, match=r"It is Redis \d+\.\d+\.\d+\. Upgrade it to 99\.1 "):
            connect(url, waits=1)


def as_user(url, rules):
    redis.from_url(url).execute_command(f"ACL SETUSER me on >word {rules}")
    return f"{url}?username=me&password=word"


def test_a_user_without_info_works_and_doctor_says_what_it_could_not_see(redis_url):
    url = as_user(redis_url, "~* &* +@all -@dangerous")
    send(create_app(url, None))
    (finding,) = examine_redis(url)
    assert finding.level == "warning"
    assert "+info" in finding.text


@pytest.mark.parametrize("rules", ["~* &* +@all -@scripting", "~* resetchannels +@all", "&* +@all"])
def test_doctor_names_the_rules_that_a_user_lacks(redis_url, rules):
    with pytest.raises(InputError, match=r"Redis refuses: .*ACL rules"):
        examine_redis(as_user(redis_url, rules))


def test_doctor_takes_a_replica_in_place_of_an_append_only_file():
    with ReplicatedRedis() as servers:
        assert [finding.level for finding in examine_redis(servers.url)] == ["ok"]
        servers.primary.config_set("appendonly", "no")
        assert [finding.level for finding in examine_redis(servers.url)] == ["warning"]
        servers.kill(servers.replica)
        wait_until(lambda: not servers.primary.info()["connected_slaves"])
        no_file, no_replica = examine_redis(servers.url)
        assert (no_file.level, "no replica" in no_replica.text) == ("problem", True)
