"""What `walq serve` keeps when a destination, a queue or the disk lets it down."""

import os
import resource
import socket
import struct

import pytest
from pika.exceptions import AMQPError, NackError

from broker import Broker
from processes import Walq, until


@pytest.fixture
def remote(tmp_path_factory):
    other = Walq(tmp_path_factory.mktemp("remote"))
    yield Broker(other.serve())
    other.kill()


@pytest.mark.parametrize("backoff", [{}, {"x-walq-backoff": 1}])
def test_outbox_keeps_returned_messages_until_they_have_a_route(walq, remote, backoff):
    local = Broker(walq.serve("--forward", "out", "--to", remote.url))
    local.ch.queue_declare("out", durable=True, arguments={"x-delivery-limit": 0} | backoff)
    local.publish("out", b"1", b"2")
    until(lambda: walq.stats("out")["delayed"] == 2)
    remote.ch.queue_declare("out", durable=True)
    until(lambda: remote.depth("out") == 2)
    assert (sorted(remote.drain("out")), walq.stats("out")["dead"]) == ([b"1", b"2"], 0)


def test_outbox_does_not_expire_under_its_forwarder(walq, remote):
    local = Broker(walq.serve("--forward", "out", "--to", remote.url))
    for name in ["out", "idle"]:
        local.ch.queue_declare(name, durable=True, arguments={"x-expires": 5000})
    until(lambda: walq.run("stats", "idle", check=False).returncode)
    assert local.depth("out") == 0


@pytest.mark.parametrize(
    ("strategy", "kept"), [("at-most-once", 10_000), ("at-least-once", 10_001)]
)
def test_strategy_decides_whether_unroutable_dead_letters_are_capped(walq, strategy, kept):
    arguments = {"x-dead-letter-strategy": strategy, "x-dead-letter-exchange": "absent"}
    queue = Broker(walq.serve()).queue("q", arguments | {"x-max-length": 1})
    walq.run("enqueue", queue, "--lines", stdin="m\n" * 10_002)
    until(lambda: walq.stats(queue)["dead"] + walq.stats(queue)["dead_dropped"] == 10_001)
    assert walq.stats(queue)["dead"] == kept


@pytest.mark.parametrize("declared_again", [False, True])
def test_commit_goes_through_when_an_acked_message_has_lost_its_queue(walq, declared_again):
    client = Broker(walq.serve())
    source, target, channel = client.queue("in"), client.queue("out"), client.conn.channel()
    client.publish(source, b"job")
    channel.tx_select()
    channel.basic_ack(client.get(source, channel).tag)
    channel.basic_publish("", target, b"result")
    client.ch.queue_delete(source)
    if declared_again:
        client.queue("in")
    channel.tx_commit()
    assert client.drain(target) == [b"result"]


def test_blocked_connection_takes_no_deliveries_and_its_reset_is_noticed(walq):
    client = Broker(walq.serve("--max-disk-bytes", "16MiB"))
    work, filler, body = client.queue("work"), client.queue("filler"), os.urandom(100_000)
    client.publish(work, b"m")
    held = client.get(work)
    with pytest.raises(NackError):
        for _ in range(1000):
            client.publish(filler, body)

    blocked, notices = client.connect(heartbeat=0), []
    blocked.add_on_connection_blocked_callback(lambda *_: notices.append("blocked"))
    channel = blocked.channel()
    inbox = client.consume(work, channel)
    channel.basic_publish("", filler, body)
    client.wait(lambda: notices)
    client.ch.basic_nack(held.tag)
    client.linger(0.6)
    assert (inbox, client.get(work).body) == ([], b"m")

    tcp = blocked._impl._transport._sock
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    tcp.close()
    until(lambda: client.ch.queue_declare(work, passive=True).method.consumer_count == 0)


def test_server_exits_when_its_store_fails(walq):
    client = Broker(walq.serve())
    queue = client.queue("q")
    client.publish(queue, os.urandom(100_000))
    resource.prlimit(walq.server.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(AMQPError):
        client.publish(queue, b"m")
    assert walq.server.wait(timeout=30) == 1
    assert "start the server again" in walq.log.read_text()
    assert walq.stats(queue)["ready"] == 1
