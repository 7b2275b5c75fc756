"""`walq forward` in front of a real RabbitMQ quorum queue."""

import signal
import time

import pytest
from pika.exceptions import NackError

from broker import Broker
from processes import Rabbit, until

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    node = Rabbit(tmp_path_factory.mktemp("rabbit"))
    node.start()
    yield node
    node.stop()


def enqueue(walq, queue, numbers):
    walq.run("enqueue", queue, "--lines", stdin="".join(f"{n}\n" for n in numbers))


def receive(rabbit, queue):
    """Waits for the queue to hold something, and takes all of it."""
    client = Broker(rabbit.url)
    waiting = until(lambda: client.depth(queue))
    inbox = client.consume(queue, auto_ack=True)
    until(lambda: client.linger(0.05) or len(inbox) >= waiting)
    client.close()
    return inbox


def test_broker_killed_midway_costs_no_message_no_order_and_no_attempt(walq, rabbit):
    queue, total = Broker(rabbit.url).queue("q", QUORUM), 30_000
    # RabbitMQ can lose a quorum queue that it is killed just after declaring.
    rabbit.stop()
    rabbit.start()
    client = Broker(rabbit.url)
    walq.run("declare", queue, "--max-attempts", "1")
    enqueue(walq, queue, range(total))
    forwarder = walq.spawn("forward", queue, "--to", rabbit.url, "--until-empty")
    until(lambda: client.depth(queue) > 1000)
    rabbit.kill()
    assert 0 < walq.stats(queue)["ready"] < total
    rabbit.start()
    assert forwarder.communicate(timeout=90)[0] == f"{total}\n"
    assert (walq.records("list", queue), walq.stats(queue)["dead"]) == ([], 0)

    arrivals = [(int(m.body), m.props.message_id) for m in receive(rabbit, queue)]
    first_arrivals = list(dict.fromkeys(arrivals))
    assert [number for number, _ in first_arrivals] == list(range(total))
    assert len({message_id for _, message_id in first_arrivals}) == total


def test_nothing_is_acked_or_runs_out_while_the_broker_hangs(walq, rabbit):
    queue = Broker(rabbit.url).queue("q", QUORUM)
    walq.run("declare", queue, "--max-attempts", "1", "--lease", "2s")
    enqueue(walq, queue, [0])
    forwarder = walq.spawn("forward", queue, WALQ_FORWARD_URL=rabbit.url)
    receive(rabbit, queue)
    until(lambda: not walq.records("list", queue))
    rabbit.signal(signal.SIGSTOP)
    try:
        enqueue(walq, queue, [1])
        time.sleep(3)
        assert [(m["state"], m["attempt"]) for m in walq.records("list", queue)] == [("leased", 1)]
        forwarder.terminate()
        assert (forwarder.communicate(timeout=20)[0], forwarder.returncode) == ("1\n", 0)
    finally:
        rabbit.signal(signal.SIGCONT)
    assert [(m["state"], m["attempt"]) for m in walq.records("list", queue)] == [("ready", 0)]


def test_returned_and_refused_messages_fail_and_the_others_arrive_as_published(walq, rabbit):
    remote = Broker(rabbit.url)
    exchange = remote.exchange("x")
    queue = remote.queue("q", QUORUM, bind=(exchange, "bound"))
    walq.run("declare", "outbox", "--max-attempts", "1")
    local = Broker(walq.serve("--max-body-bytes", "20MiB"))
    local.ch.queue_bind("outbox", "amq.fanout")
    for n in range(100):
        key = "unbound" if n % 10 == 3 else "bound"
        body = bytes(17 * 2**20) if n == 50 else b"%d" % n
        local.publish(key, body, exchange="amq.fanout", headers={"n": n}, message_id=f"m{n}")
    walq.kill()

    command = ["forward", "outbox", "--to", rabbit.url, "--exchange", exchange, "--until-empty"]
    assert walq.run(*command).stdout == "89\n"
    letters = walq.records("dead", "list", "outbox")
    assert [int(m["body"]) for m in letters if "NO_ROUTE" in m["error"]] == list(range(3, 100, 10))
    assert sum("larger than" in m["error"] for m in letters) == 1
    seen = [(int(m.body), m.headers["n"], m.props.message_id) for m in receive(rabbit, queue)]
    expected = [(n, n, f"m{n}") for n in range(100) if n % 10 != 3 and n != 50]
    assert list(dict.fromkeys(seen)) == expected


def test_full_remote_queue_is_waited_for(walq, rabbit):
    remote = Broker(rabbit.url)
    queue = remote.queue("q", QUORUM | {"x-max-length": 5, "x-overflow": "reject-publish"})
    remote.publish(queue, b"filler")
    until(lambda: not accepted(remote, queue))
    walq.run("declare", queue, "--max-attempts", "1")
    enqueue(walq, queue, [1])
    forwarder = walq.spawn("forward", queue, "--to", rabbit.url, "--until-empty")
    until(lambda: "full or unavailable" in walq.log.read_text())
    remote.ch.queue_purge(queue)
    assert forwarder.communicate(timeout=30)[0] == "1\n"
    assert [m.body for m in receive(rabbit, queue)] == [b"1"]


def accepted(remote, queue):
    try:
        remote.publish(queue, b"filler")
    except NackError:
        return False
    return True


def test_wrong_password_or_exchange_is_an_error_that_costs_nothing(walq, rabbit):
    enqueue(walq, "q", [1])
    wrong_password = ["--to", rabbit.url.replace("guest@", "secret@")]
    wrong_exchange = ["--to", rabbit.url, "--exchange", "absent"]
    for flags, cause in [(wrong_password, "ACCESS_REFUSED"), (wrong_exchange, "NOT_FOUND")]:
        failed = walq.run("forward", "q", *flags, check=False)
        assert failed.returncode == 1
        assert cause in failed.stderr
        assert "secret" not in failed.stderr
    assert [(m["state"], m["attempt"]) for m in walq.records("list", "q")] == [("ready", 0)]


def test_server_forwards_a_queue_that_a_client_declares(walq, rabbit):
    queue = Broker(rabbit.url).queue("q", QUORUM)
    local = Broker(walq.serve("--forward", queue, "--to", rabbit.url))
    local.ch.queue_declare(queue, durable=True, arguments=QUORUM)
    local.publish(queue, b"m", user_id="guest", content_type="text/plain")
    (message,) = receive(rabbit, queue)
    assert (message.body, message.props.content_type) == (b"m", "text/plain")
    assert (message.props.delivery_mode, message.props.user_id) == (2, None)
    assert message.props.message_id == message.headers["x-walq-id"]
    walq.server.terminate()
    assert (walq.server.wait(), walq.records("list", queue)) == (0, [])
