"""Dispatch: turns among consumers, prefetch scopes, cancel, recover and delivery counts."""

import pytest


def bodies(inbox):
    return [message.body for message in inbox]


def test_idle_consumers_take_turns(broker):
    queue = broker.queue("q")
    inboxes = [broker.consume(queue, broker.channel(broker.connect())) for _ in range(3)]
    for sent in range(1, 10):
        broker.publish(queue, b"m")
        broker.wait(lambda sent=sent: sum(map(len, inboxes)) == sent)
    assert [len(inbox) for inbox in inboxes] == [3, 3, 3]


@pytest.mark.parametrize(("shared", "limit"), [(False, 4), (True, 2)])
def test_prefetch_is_per_consumer_unless_global(broker, shared, limit):
    queues, channel = [broker.queue(name) for name in "ab"], broker.channel()
    for queue in queues:
        broker.publish(queue, b"1", b"2", b"3", b"4")
    channel.basic_qos(prefetch_count=2, global_qos=shared)
    inboxes = [broker.consume(queue, channel) for queue in queues]
    for expected in (limit, limit + 1):
        broker.wait(lambda expected=expected: sum(map(len, inboxes)) == expected)
        broker.linger()
        assert sum(map(len, inboxes)) == expected
        if expected == limit:
            channel.basic_ack(1)


def test_new_prefetch_reaches_running_consumers_only_if_global(broker):
    for shared, expected in [(False, 1), (True, 3)]:
        queue, channel = broker.queue(f"q{shared}"), broker.channel()
        broker.publish(queue, b"1", b"2", b"3", b"4")
        channel.basic_qos(prefetch_count=1, global_qos=shared)
        inbox = broker.consume(queue, channel)
        channel.basic_qos(prefetch_count=3, global_qos=shared)
        broker.wait(lambda inbox=inbox, expected=expected: len(inbox) == expected)
        broker.linger()
        assert len(inbox) == expected


def test_auto_ack_ignores_prefetch_and_nothing_comes_back(broker):
    queue, channel = broker.queue("q"), broker.channel()
    broker.publish(queue, b"1", b"2", b"3")
    channel.basic_qos(prefetch_count=1)
    inbox = broker.consume(queue, channel, auto_ack=True)
    broker.wait(lambda: len(inbox) == 3)
    channel.close()
    assert (bodies(inbox), broker.depth(queue)) == ([b"1", b"2", b"3"], 0)


def test_cancel_stops_deliveries_and_leaves_the_unacknowledged_to_settle(broker):
    queue, channel = broker.queue("q"), broker.channel()
    inbox = broker.consume(queue, channel, consumer_tag="mine")
    broker.publish(queue, b"acked", b"abandoned")
    broker.wait(lambda: len(inbox) == 2)
    channel.basic_cancel("mine")
    broker.publish(queue, b"later")
    reply = broker.ch.queue_declare(queue, passive=True).method
    assert (reply.message_count, reply.consumer_count) == (1, 0)
    channel.basic_ack(inbox[0].tag)
    channel.close()
    broker.wait_depth(queue, 2)
    assert broker.drain(queue) == [b"abandoned", b"later"]


def test_recover_redelivers_everything_unacknowledged(broker):
    queue, channel = broker.queue("q"), broker.channel()
    broker.publish(queue, b"1", b"2")
    inbox = broker.consume(queue, channel)
    broker.wait(lambda: len(inbox) == 2)
    channel.basic_recover(requeue=True)
    broker.wait(lambda: len(inbox) == 4)
    again = [(m.body, m.tag, m.method.redelivered) for m in inbox[2:]]
    assert again == [(b"1", 3, True), (b"2", 4, True)]


def test_tag_zero_with_multiple_settles_everything(broker):
    queue, channel = broker.queue("q"), broker.channel()
    broker.publish(queue, b"1", b"2")
    assert [broker.get(queue, channel).tag for _ in range(2)] == [1, 2]
    channel.basic_ack(0, multiple=True)
    channel.close()
    assert broker.depth(queue) == 0


def test_exclusive_consumer_has_the_queue_to_itself(broker):
    queue = broker.queue("q")
    for first_is_exclusive in (True, False):
        tag = broker.ch.basic_consume(queue, print, exclusive=first_is_exclusive)
        with broker.refused(403) as channel:
            channel.basic_consume(queue, print, exclusive=not first_is_exclusive)
        broker.ch.basic_cancel(tag)


def test_closing_a_channel_counts_towards_the_delivery_limit(broker):
    work, dead = broker.queue_with_dlq({"x-queue-type": "quorum", "x-delivery-limit": 1})
    broker.publish(work, b"m", delivery_mode=2)
    for _ in range(2):
        channel = broker.channel()
        inbox = broker.consume(work, channel)
        broker.wait(lambda inbox=inbox: inbox)
        channel.close()
    assert broker.get(dead).headers["x-death"][0]["reason"] == "delivery_limit"


def test_length_limits_count_ready_messages_and_their_bodies(broker):
    by_count = broker.queue("count", {"x-max-length": 1})
    broker.publish(by_count, b"held")
    broker.get(by_count)
    broker.publish(by_count, b"1", b"2")
    by_bytes = broker.queue("bytes", {"x-max-length-bytes": 5})
    broker.publish(by_bytes, b"11", b"22", b"33")
    assert (broker.drain(by_count), broker.drain(by_bytes)) == ([b"2"], [b"22", b"33"])


def test_priority_means_nothing_to_a_queue_without_a_maximum(broker):
    exchange = broker.exchange("x", "fanout")
    plain = broker.queue("plain", bind=(exchange, ""))
    ranked = broker.queue("ranked", {"x-max-priority": 2}, bind=(exchange, ""))
    for priority in (1, 2, 9):
        broker.publish("", b"%d" % priority, exchange=exchange, priority=priority)
    assert broker.drain(plain) == [b"1", b"2", b"9"]
    assert broker.drain(ranked) == [b"2", b"9", b"1"]


@pytest.mark.parametrize(("arguments", "expiration"), [({"x-message-ttl": 0}, None), ({}, "0")])
def test_ttl_of_zero_expires_a_message_that_nobody_waits_for(broker, arguments, expiration):
    work, dead = broker.queue_with_dlq(arguments)
    broker.publish(work, b"m", expiration=expiration)
    assert broker.get(dead).headers["x-death"][0]["reason"] == "expired"
