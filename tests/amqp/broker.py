"""The pika client that the tests drive a broker with."""

import contextlib
import time
import uuid
from typing import NamedTuple

import pika
import pytest
from pika.exceptions import AMQPError, ChannelClosedByBroker

PATIENCE = 5.0


class Message(NamedTuple):
    method: pika.amqp_object.Method
    props: pika.BasicProperties
    body: bytes

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def headers(self):
        return self.props.headers or {}


class Broker:
    """A client that gives everything it declares a unique name and deletes it afterwards.

    `ch` is in confirm mode, so a message has reached its queues when `publish` returns.
    """

    def __init__(self, url):
        self.url = url
        self._prefix = f"t{uuid.uuid4().hex[:12]}"
        self._connections = []
        self._queues = []
        self._exchanges = []
        self.conn = self.connect()
        self.ch = self.channel()

    def parameters(self, **tuning):
        parameters = pika.URLParameters(self.url)
        for key, value in tuning.items():
            setattr(parameters, key, value)
        return parameters

    def connect(self, **tuning):
        self._connections.append(pika.BlockingConnection(self.parameters(**tuning)))
        return self._connections[-1]

    def channel(self, conn=None):
        channel = (conn or self.conn).channel()
        channel.confirm_delivery()
        return channel

    def name(self, label):
        return f"{self._prefix}.{label}"

    def exchange(self, label, kind="direct", **options):
        name = self.name(label)
        self.ch.exchange_declare(name, kind, durable=True, **options)
        self._exchanges.append(name)
        return name

    def queue(self, label, arguments=None, bind=None, **options):
        """Declares a durable queue; `bind` is an (exchange, binding key) pair."""
        name = self.name(label)
        self.ch.queue_declare(name, durable=True, arguments=arguments, **options)
        self._queues.append(name)
        if bind:
            self.ch.queue_bind(name, *bind)
        return name

    def queue_with_dlq(self, arguments=None):
        """Declares a queue and a second one that receives its dead letters."""
        dead = self.queue("dead")
        route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
        return self.queue("work", route | (arguments or {})), dead

    def publish(self, key, *bodies, exchange="", **properties):
        for body in bodies:
            self.ch.basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def wait(self, probe):
        """Serves every open connection until `probe` returns something true."""
        deadline = time.monotonic() + PATIENCE
        while not (result := probe()):
            assert time.monotonic() < deadline, "timed out waiting for the broker"
            self._serve()
        return result

    def linger(self, seconds=0.2):
        """Gives the broker time to do something that it must not do."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._serve()

    def _serve(self):
        for conn in self._connections:
            if conn.is_open:
                conn.process_data_events(0.005)

    def poll(self, queue, channel=None, auto_ack=False):
        reply = (channel or self.ch).basic_get(queue, auto_ack)
        return Message(*reply) if reply[0] else None

    def get(self, queue, channel=None, auto_ack=False):
        return self.wait(lambda: self.poll(queue, channel, auto_ack))

    def drain(self, queue):
        """Removes the messages that are ready now and returns their bodies."""
        return [m.body for m in iter(lambda: self.poll(queue, auto_ack=True), None)]

    def depth(self, queue):
        return self.ch.queue_declare(queue, passive=True).method.message_count

    def wait_depth(self, queue, count):
        self.wait(lambda: self.depth(queue) == count)

    def consume(self, queue, channel=None, **options):
        """Starts a consumer and returns the list that its deliveries are appended to."""
        inbox = []
        (channel or self.ch).basic_consume(
            queue, lambda _, *delivery: inbox.append(Message(*delivery)), **options
        )
        return inbox

    @contextlib.contextmanager
    def refused(self, code):
        """Yields a new channel, which the broker must close with reply code `code`."""
        channel = self.conn.channel()
        with pytest.raises(ChannelClosedByBroker) as caught:
            yield channel
            # A round trip brings out errors from methods that have no reply.
            channel.basic_qos(prefetch_count=0)
        assert caught.value.reply_code == code
        # pika reports the same closure once more from the connection's event loop.
        with contextlib.suppress(ChannelClosedByBroker):
            self.conn.process_data_events(0)
        assert self.conn.is_open

    def close(self):
        for conn in self._connections:
            with contextlib.suppress(AMQPError):
                conn.close()
        with pika.BlockingConnection(self.parameters()) as conn:
            channel = conn.channel()
            for name in self._queues:
                channel.queue_delete(name)
            for name in self._exchanges:
                channel.exchange_delete(name)
