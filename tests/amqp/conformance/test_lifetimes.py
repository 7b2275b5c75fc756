"""Queues and exchanges that go away by themselves, and what consumers hear of it."""

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker


def exists(broker, queue=None, exchange=None):
    with pika.BlockingConnection(broker.parameters()) as conn:
        try:
            if queue:
                conn.channel().queue_declare(queue, passive=True)
            else:
                conn.channel().exchange_declare(exchange, passive=True)
        except ChannelClosedByBroker as closed:
            return closed.reply_code != 404
    return True


def test_server_names_a_queue_and_the_empty_name_means_the_last_declared(broker):
    names = [broker.ch.queue_declare("", exclusive=True).method.queue for _ in range(2)]
    assert all(name.startswith("amq.gen-") for name in names)
    assert names[0] != names[1]
    broker.ch.queue_bind("", "amq.direct", broker.name("key"))
    broker.publish(broker.name("key"), b"m", exchange="amq.direct")
    assert (broker.drain(names[0]), broker.drain("")) == ([], [b"m"])
    with broker.refused(404) as channel:
        channel.basic_get("")


def test_exclusive_queue_is_locked_to_its_connection_and_goes_with_it(broker):
    owner, queue = broker.connect(), broker.name("mine")
    channel = owner.channel()
    channel.queue_declare(queue, exclusive=True)
    for use in (
        lambda c: c.queue_declare(queue, exclusive=True),
        lambda c: c.queue_declare(queue, passive=True),
        lambda c: c.basic_get(queue),
        lambda c: c.basic_consume(queue, print),
        lambda c: c.queue_bind(queue, "amq.direct", "k"),
        lambda c: c.queue_purge(queue),
        lambda c: c.queue_delete(queue),
    ):
        with broker.refused(405) as other:
            use(other)
    broker.publish(queue, b"anyone may publish")
    channel.close()
    assert broker.get(queue, owner.channel()).body == b"anyone may publish"
    owner.close()
    broker.wait(lambda: not exists(broker, queue))


@pytest.mark.parametrize("leave", ["cancel", "close"])
def test_auto_delete_queue_goes_with_its_last_consumer(broker, leave):
    queue = broker.queue("q", auto_delete=True)
    assert broker.poll(queue) is None
    channels = [broker.channel(), broker.channel()]
    tags = [channel.basic_consume(queue, print) for channel in channels]
    for channel, tag in zip(channels, tags, strict=True):
        assert exists(broker, queue)
        if leave == "cancel":
            channel.basic_cancel(tag)
        else:
            channel.close()
    broker.wait(lambda: not exists(broker, queue))


def test_unused_queue_expires_but_one_with_a_consumer_does_not(broker):
    idle, used = (broker.queue(name, {"x-expires": 400}) for name in ("idle", "used"))
    tag = broker.ch.basic_consume(used, print)
    broker.linger(1.2)
    assert (exists(broker, idle), exists(broker, used)) == (False, True)
    broker.ch.basic_cancel(tag)
    broker.linger(1.2)
    assert not exists(broker, used)


def test_get_keeps_an_expiring_queue_alive(broker):
    queue = broker.queue("q", {"x-expires": 1500})
    for _ in range(10):
        broker.linger(0.2)
        assert broker.poll(queue) is None


@pytest.mark.parametrize("leave", ["unbind", "delete"])
def test_auto_delete_exchange_goes_with_its_last_binding(broker, leave):
    exchange = broker.exchange("x", auto_delete=True)
    for queue in [broker.queue(name, bind=(exchange, "k")) for name in "ab"]:
        assert exists(broker, exchange=exchange)
        if leave == "unbind":
            broker.ch.queue_unbind(queue, exchange, "k")
        else:
            broker.ch.queue_delete(queue)
    broker.wait(lambda: not exists(broker, exchange=exchange))


def test_deleting_a_queue_cancels_its_consumers(broker):
    queue, channel, cancelled = broker.queue("q"), broker.channel(broker.connect()), []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    inbox = broker.consume(queue, channel, consumer_tag="mine")
    broker.publish(queue, b"held")
    broker.wait(lambda: inbox)
    with broker.refused(406) as other:
        other.queue_delete(queue, if_unused=True)
    broker.ch.queue_delete(queue)
    assert broker.wait(lambda: cancelled) == ["mine"]
    channel.basic_ack(inbox[0].tag)
    channel.basic_qos(prefetch_count=0)


def test_consumer_at_its_prefetch_limit_hears_of_the_deletion_too(broker):
    queue, channel, cancelled = broker.queue("q"), broker.channel(broker.connect()), []
    channel.add_on_cancel_callback(cancelled.append)
    channel.basic_qos(prefetch_count=1)
    inbox = broker.consume(queue, channel)
    broker.publish(queue, b"1", b"2")
    broker.wait(lambda: inbox)
    broker.ch.queue_delete(queue)
    broker.wait(lambda: cancelled)
