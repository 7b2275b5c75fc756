"""What is left after the server is killed or stopped."""

import signal

import pika
import pytest
from pika.exceptions import ConnectionClosedByBroker

from broker import Broker

WINDOW = 200


def publish_until_killed(walq, url, first, confirms):
    """Keeps publishes in flight and a consumer busy, and kills the server after `confirms`.

    Returns the numbers that were confirmed, those that the consumer acked, and the next unused.
    """
    sent, confirmed, acked = [], set(), set()

    def publish(channel):
        while len(sent) - len(confirmed) < WINDOW:
            sent.append(first + len(sent))
            channel.basic_publish("amq.fanout", "", b"%d" % sent[-1])

    def on_confirm(channel, answer):
        assert isinstance(answer, pika.spec.Basic.Ack)
        tag = answer.delivery_tag
        confirmed.update(sent[len(confirmed) if answer.multiple else tag - 1 : tag])
        if len(confirmed) >= confirms:
            walq.server.kill()
        publish(channel)

    def on_delivery(channel, method, _properties, body):
        acked.add(int(body))
        channel.basic_ack(method.delivery_tag)

    def on_channel(channel):
        channel.basic_qos(prefetch_count=50)
        channel.basic_consume("consumed", on_delivery)
        channel.confirm_delivery(
            lambda frame: on_confirm(channel, frame.method), callback=lambda _: publish(channel)
        )

    pika.SelectConnection(
        pika.URLParameters(url),
        on_open_callback=lambda c: c.channel(on_open_callback=on_channel),
        on_close_callback=lambda c, _: c.ioloop.stop(),
    ).ioloop.start()
    assert walq.server.wait() == -signal.SIGKILL
    return confirmed, acked, first + len(sent)


def test_every_confirmed_message_survives_kills_under_load(walq):
    url = walq.serve()
    with pika.BlockingConnection(pika.URLParameters(url)) as conn:
        channel = conn.channel()
        for queue in ("kept", "consumed"):
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, "amq.fanout")
    confirmed, acked, unused = set(), set(), 0
    for confirms in (1, 700, 1500, 300, 2500):
        now_confirmed, now_acked, unused = publish_until_killed(walq, url, unused, confirms)
        confirmed |= now_confirmed
        acked |= now_acked
        url = walq.serve()

    kept, unconsumed = ([int(b) for b in Broker(url).drain(q)] for q in ("kept", "consumed"))
    assert len(confirmed) >= 5001
    assert kept == sorted(set(kept))
    assert confirmed <= set(kept)
    assert acked | set(unconsumed) == set(kept)


def test_only_durable_queues_and_exchanges_outlive_the_server(walq):
    client = Broker(walq.serve())
    client.ch.queue_declare("durable", durable=True, arguments={"x-max-length": 5})
    client.ch.queue_declare("expiring", durable=True, arguments={"x-expires": 3000})
    client.ch.queue_declare("transient")
    client.ch.queue_declare("exclusive", durable=True, exclusive=True)
    client.ch.exchange_declare("durable", durable=True)
    client.ch.exchange_declare("transient")
    client.ch.queue_bind("durable", "durable", "k")
    walq.kill()

    client = Broker(walq.serve())
    client.publish("k", b"m", exchange="durable")
    assert client.drain("durable") == [b"m"]
    with client.refused(406) as channel:
        channel.queue_declare("durable", durable=True)
    with client.refused(404) as channel:
        channel.exchange_declare("transient", passive=True)
    assert {q["queue"] for q in walq.records("stats")} <= {"durable", "expiring"}
    client.linger(3)
    client.wait(lambda: [q["queue"] for q in walq.records("stats")] == ["durable"])


def test_stopping_tells_clients_and_costs_no_attempt_and_no_auto_delete_queue(walq):
    client = Broker(walq.serve())
    queue = client.queue("q", {"x-delivery-limit": 0}, auto_delete=True)
    client.publish(queue, b"m")
    inbox = client.consume(queue)
    client.wait(lambda: inbox)
    walq.server.terminate()
    assert walq.server.wait() == 0
    with pytest.raises(ConnectionClosedByBroker) as caught:
        client.linger()
    assert caught.value.reply_code == 320
    assert [(m["state"], m["attempt"]) for m in walq.records("list", queue)] == [("ready", 0)]
