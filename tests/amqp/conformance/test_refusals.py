"""Logins, heartbeats, the built-in exchanges, and the reply code of each refusal."""

import time

import pika
import pytest
from pika.exceptions import (
    AMQPConnectionError,
    ConnectionClosedByBroker,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
)


def test_wrong_password_and_unknown_virtual_host_are_refused(broker):
    with pytest.raises(ProbableAuthenticationError, match="403"):
        broker.connect(credentials=pika.PlainCredentials("guest", "wrong"))
    with pytest.raises(ProbableAccessDeniedError, match="530"):
        broker.connect(virtual_host="elsewhere")


def test_heartbeats_keep_an_idle_connection_and_their_absence_ends_it(broker):
    queue = broker.queue("q")
    broker.publish(queue, b"m")
    lively = broker.connect(heartbeat=1)
    with pika.BlockingConnection(broker.parameters(heartbeat=1)) as silent:
        broker.get(queue, silent.channel())
        deadline = time.monotonic() + 10
        while broker.depth(queue) == 0:
            assert time.monotonic() < deadline
            broker.linger()
        with pytest.raises(AMQPConnectionError):
            silent.channel()
    assert lively.channel().is_open


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic"])
def test_built_in_exchanges_route_and_cannot_be_deleted(broker, kind):
    exchange, key = f"amq.{kind}", broker.name("key")
    broker.ch.exchange_declare(exchange, kind, durable=True)
    queue = broker.queue("q", bind=(exchange, key))
    broker.publish(key, b"bound", exchange=exchange)
    broker.ch.queue_unbind(queue, exchange, key)
    broker.ch.queue_unbind(queue, exchange, key)
    broker.publish(key, b"unbound", exchange=exchange)
    assert broker.drain(queue) == [b"bound"]
    with broker.refused(403) as channel:
        channel.exchange_delete(exchange)


def test_reserved_names_are_refused(broker):
    queue = broker.queue("q")
    for misuse in (
        lambda c: c.queue_declare("amq.mine", durable=True),
        lambda c: c.exchange_declare("amq.mine"),
        lambda c: c.exchange_declare(""),
        lambda c: c.exchange_delete(""),
        lambda c: c.queue_bind(queue, "", "k"),
        lambda c: c.queue_unbind(queue, "", "k"),
    ):
        with broker.refused(403) as channel:
            misuse(channel)


def test_missing_queue_or_exchange_is_not_found(broker):
    queue, absent = broker.queue("q"), broker.name("absent")
    for misuse in (
        lambda c: c.basic_publish(absent, "k", b"m"),
        lambda c: c.basic_get(absent),
        lambda c: c.basic_consume(absent, print),
        lambda c: c.queue_purge(absent),
        lambda c: c.queue_bind(absent, "amq.direct", "k"),
        lambda c: c.queue_bind(queue, absent, "k"),
    ):
        with broker.refused(404) as channel:
            misuse(channel)
    broker.ch.exchange_delete(absent)
    broker.ch.queue_unbind(absent, absent, "k")


def test_exchange_flags_are_kept(broker):
    internal = broker.exchange("x", internal=True)
    queue = broker.queue("q", bind=(internal, "k"))
    with broker.refused(403) as channel:
        channel.basic_publish(internal, "k", b"m")
    with broker.refused(406) as channel:
        channel.exchange_declare(internal, durable=True)
    with broker.refused(406) as channel:
        channel.exchange_delete(internal, if_unused=True)
    assert broker.depth(queue) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-message-ttl": -1},
        {"x-message-ttl": "soon"},
        {"x-expires": 0},
        {"x-max-length": -1},
        {"x-max-priority": 256},
        {"x-overflow": "sideways"},
        {"x-dead-letter-exchange": 7},
        {"x-dead-letter-routing-key": "without an exchange"},
        {"x-queue-type": "quorum", "x-max-priority": 5},
    ],
    ids=str,
)
def test_bad_queue_argument_is_refused(broker, arguments):
    with broker.refused(406) as channel:
        channel.queue_declare(broker.name("q"), durable=True, arguments=arguments)


def test_quorum_queue_must_be_durable_and_shared(broker):
    for flags in ({}, {"durable": True, "exclusive": True}, {"durable": True, "auto_delete": True}):
        with broker.refused(406) as channel:
            channel.queue_declare(broker.name("q"), arguments={"x-queue-type": "quorum"}, **flags)


def test_classic_is_the_default_queue_type(broker):
    queue = broker.queue("q")
    broker.ch.queue_declare(queue, durable=True, arguments={"x-queue-type": "classic"})
    with broker.refused(406) as channel:
        channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})


@pytest.mark.parametrize("wrong", [{"expiration": "soon"}, {"expiration": "-1"}, {"user_id": "x"}])
def test_bad_message_property_is_refused(broker, wrong):
    queue = broker.queue("q")
    with broker.refused(406) as channel:
        channel.basic_publish("", queue, b"m", pika.BasicProperties(**wrong))
    assert broker.depth(queue) == 0


def test_body_over_16_mib_is_refused(broker):
    queue = broker.queue("q")
    with broker.refused(406) as channel:
        channel.basic_publish("", queue, bytes(16 * 2**20 + 1))
    broker.publish(queue, bytes(16 * 2**20), b"")
    assert [len(body) for body in broker.drain(queue)] == [16 * 2**20, 0]


@pytest.mark.parametrize(
    ("misuse", "code"),
    [
        (lambda c: c.basic_recover(requeue=False), 540),
        (lambda c: c.basic_qos(prefetch_size=1000), 540),
        (lambda c: c.flow(False), 540),
    ],
    ids=["recover without requeue", "prefetch size", "flow"],
)
def test_unimplemented_method_closes_the_connection(broker, misuse, code):
    with pytest.raises(ConnectionClosedByBroker) as caught:
        misuse(broker.connect().channel())
    assert caught.value.reply_code == code


def test_unknown_exchange_type_is_refused(broker):
    with broker.refused(406) as channel:
        channel.exchange_declare(broker.name("x"), "sideways")
