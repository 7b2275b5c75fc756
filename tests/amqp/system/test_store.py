"""AMQP clients beside the command line, and what walq does that RabbitMQ does not."""

import os
import re
import threading
import time
import urllib.request

import kombu
import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker, NackError

from broker import Broker


@pytest.fixture
def client(walq):
    return Broker(walq.serve())


def test_queue_from_the_command_line_keeps_its_own_settings(walq, client):
    walq.run("declare", "jobs", "--max-attempts", "2", "--backoff", "1h")
    walq.run("enqueue", "jobs", "body", "--key", "job-1", "--header", "k=v", "--priority", "3")
    client.ch.queue_declare("jobs", durable=True)
    with client.refused(406) as channel:
        channel.queue_declare("jobs", durable=True, arguments={"x-message-ttl": 1})
    message = client.get("jobs")
    assert (message.body, message.method.routing_key) == (b"body", "jobs")
    assert (message.props.message_id, message.props.priority) == ("job-1", 3)
    assert message.headers == {"k": "v"}
    client.ch.basic_nack(message.tag)
    assert client.poll("jobs") is None
    assert walq.stats("jobs")["delayed"] == 1


def test_operator_replays_a_letter_that_rabbitmq_would_have_dropped(walq, client):
    queue = client.queue("q")
    inbox = client.consume(queue)
    client.publish(queue, b"m", headers={"mine": 1})
    client.ch.basic_reject(client.wait(lambda: inbox and inbox.pop()).tag, requeue=False)
    (letter,) = client.wait(lambda: walq.records("dead", "list", queue))
    assert (letter["body"], letter["reason"]) == ("m", "rejected")
    assert walq.run("dead", "replay", queue).stdout == "1\n"
    assert client.wait(lambda: inbox)[0].headers == {"mine": 1}


def test_backoff_arguments_delay_a_requeue(client):
    queue = client.queue("q", {"x-walq-backoff": 300, "x-walq-backoff-max": 1000})
    client.publish(queue, b"m")
    tag, started = client.get(queue).tag, time.monotonic()
    client.ch.basic_nack(tag)
    assert client.get(queue).method.redelivered
    assert time.monotonic() - started >= 0.2


def test_message_expires_on_time_behind_one_that_does_not(client):
    work, dead = client.queue_with_dlq()
    client.publish(work, b"slow", expiration="60000")
    client.publish(work, b"quick", expiration="20")
    assert (client.get(dead).body, client.depth(work)) == (b"quick", 1)


def test_delivery_held_past_the_timeout_closes_its_channel_and_comes_back(client):
    queue, channel = client.queue("q", {"x-consumer-timeout": 200}), client.connect().channel()
    client.publish(queue, b"m")
    client.get(queue, channel)
    with pytest.raises(ChannelClosedByBroker, match="406.*timed out"):
        client.wait(lambda: channel.basic_qos(prefetch_count=0))
    assert client.depth(queue) == 1


def test_celerys_library_can_raise_the_prefetch_of_a_running_consumer(client):
    queue, inbox = client.queue("q"), []
    client.publish(queue, b"1", b"2", b"3")
    with kombu.Connection(client.url) as conn:
        channel = conn.channel()
        channel.basic_qos(0, 1, not conn.qos_semantics_matches_spec)
        channel.basic_consume(queue, callback=inbox.append)
        channel.basic_qos(0, 2, not conn.qos_semantics_matches_spec)
        while len(inbox) < 2:
            conn.drain_events(timeout=5)
        assert client.depth(queue) == 1


def test_transaction_that_cannot_commit_changes_nothing(client):
    roomy = client.queue("roomy")
    full = client.queue("full", {"x-max-length": 1, "x-overflow": "reject-publish"})
    client.publish(full, b"first")
    client.publish(roomy, b"input")
    with client.refused(406) as channel:
        channel.tx_select()
        channel.basic_ack(client.get(roomy, channel).tag)
        channel.basic_publish("", roomy, b"output")
        channel.basic_publish("", full, b"output")
        channel.tx_commit()
    client.wait_depth(roomy, 1)
    assert (client.drain(roomy), client.drain(full)) == ([b"input"], [b"first"])


def test_what_walq_does_not_honour_is_refused_by_name(client):
    queue, exchange = client.queue("q"), client.exchange("x")
    for name, misuse in {
        "x-single-active-consumer": lambda c: c.queue_declare(
            "new", arguments={"x-single-active-consumer": True}
        ),
        "x-queue-type": lambda c: c.queue_declare("new", arguments={"x-queue-type": "stream"}),
        "headers": lambda c: c.exchange_declare("new", "headers"),
        "alternate-exchange": lambda c: c.exchange_declare(
            "new", arguments={"alternate-exchange": exchange}
        ),
        "x-match": lambda c: c.queue_bind(queue, exchange, "k", {"x-match": "all"}),
        "x-priority": lambda c: c.basic_consume(queue, print, arguments={"x-priority": 1}),
        "reply-to": lambda c: c.basic_consume("amq.rabbitmq.reply-to", print, auto_ack=True),
        "CC": lambda c: c.basic_publish("", queue, b"", pika.BasicProperties(headers={"CC": []})),
    }.items():
        with pytest.raises(ChannelClosedByBroker, match=name):
            misuse(client.channel(client.connect()))
    with pytest.raises(ConnectionClosedByBroker, match="540"):
        client.connect().channel().exchange_bind(exchange, "amq.direct")


def test_full_disk_nacks_or_blocks_publishers_while_consumers_go_on(walq):
    client = Broker(walq.serve("--max-disk-bytes", "16MiB"))
    queue, body, stored = client.queue("q"), os.urandom(100_000), 0
    with pytest.raises(NackError):
        while stored < 1000:
            client.publish(queue, body)
            stored += 1

    notices = []

    def publish_without_confirms():
        with pika.BlockingConnection(client.parameters()) as conn:
            conn.add_on_connection_blocked_callback(lambda *_: notices.append("blocked"))
            conn.add_on_connection_unblocked_callback(lambda *_: notices.append("unblocked"))
            channel = conn.channel()
            for _ in range(5):
                channel.basic_publish("", queue, body)
            while "unblocked" not in notices:
                conn.process_data_events(0.01)

    publisher = threading.Thread(target=publish_without_confirms, daemon=True)
    publisher.start()
    client.wait(lambda: notices)
    assert [client.get(queue, auto_ack=True).body for _ in range(stored)] == [body] * stored
    publisher.join()
    assert (notices[:2], client.drain(queue)) == (["blocked", "unblocked"], [body] * 5)


def test_metrics_show_what_was_published(walq):
    client = Broker(walq.serve("--metrics", "127.0.0.1:0"))
    queue = client.queue("q")
    client.publish(queue, b"1", b"2")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(re.search(r"http://\S+", walq.log.read_text())[0]) as page:
        assert re.search(rf'queue="{queue}".*ready.* 2$', page.read().decode(), re.MULTILINE)


def test_operator_deleting_a_queue_cancels_a_consumer_at_its_global_prefetch(walq, client):
    queue, cancelled = client.queue("q"), []
    client.ch.add_on_cancel_callback(cancelled.append)
    client.ch.basic_qos(prefetch_count=1, global_qos=True)
    inbox = client.consume(queue)
    client.publish(queue, b"1", b"2")
    client.wait(lambda: inbox)
    walq.run("delete", queue, "--yes")
    client.wait(lambda: cancelled)
