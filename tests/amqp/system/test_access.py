"""Users, TLS, and the bounds that keep one client from costing the others."""

import os
import socket
import ssl
import subprocess

import pika
import pytest
from pika.exceptions import AMQPConnectionError, ProbableAuthenticationError

from broker import Broker
from processes import until


def test_users_come_from_a_file(walq):
    users = walq.directory / "users"
    users.write_text("\ufeff# comment\r\n\r\napp:pass:word\r\nguest:changed\r\n")
    url = walq.serve("--users", users)
    assert Broker(url.replace("guest:guest", "app:pass%3Aword")).conn.is_open
    for login in ("app:wrong", "guest:guest", "nobody:pass%3Aword"):
        with pytest.raises(ProbableAuthenticationError):
            Broker(url.replace("guest:guest", login))


def test_bad_users_file_is_named_without_showing_its_content(walq):
    users = walq.directory / "users"
    users.write_text("app:secret\nanother-secret\n")
    failed = walq.run("serve", "--amqp", "127.0.0.1:0", "--users", users, check=False)
    assert (failed.returncode, "line 2" in failed.stderr) == (1, True)
    assert "secret" not in failed.stderr


def test_tls_serves_clients_and_the_forwarder_and_nothing_in_the_clear(walq, tmp_path_factory):
    cert, key = walq.directory / "cert.pem", walq.directory / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=walq"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    subprocess.run([*f"{request} {extensions}".split(), "-out", cert, "-keyout", key], check=True)
    url = walq.serve("--tls-cert", cert, "--tls-key", key)
    with pytest.raises(AMQPConnectionError):
        Broker(url.replace("amqps", "amqp"))

    parameters = pika.URLParameters(url)
    parameters.ssl_options = pika.SSLOptions(ssl.create_default_context(cafile=cert), "127.0.0.1")
    with pika.BlockingConnection(parameters) as conn:
        channel, body = conn.channel(), os.urandom(8_000_000)
        channel.queue_declare("q", durable=True)
        channel.basic_publish("", "q", body)
        assert channel.basic_get("q", auto_ack=True)[2] == body

        outbox = type(walq)(tmp_path_factory.mktemp("outbox"))
        outbox.run("enqueue", "q", "forwarded")
        forwarder = outbox.spawn(
            "forward", "q", "--to", url, "--until-empty", SSL_CERT_FILE=str(cert)
        )
        try:
            assert forwarder.communicate(timeout=30)[0] == "1\n"
        finally:
            outbox.kill()
        assert channel.basic_get("q", auto_ack=True)[2] == b"forwarded"


def test_connections_past_the_limit_are_closed_and_the_others_go_on(walq):
    client = Broker(walq.serve("--max-connections", "2"))
    second = client.connect()
    with socket.create_connection(("127.0.0.1", walq.port), timeout=5) as third:
        assert third.recv(1) == b""
    second.close()
    client.linger(0.5)
    assert client.connect().is_open


def test_consumer_that_stops_reading_is_sent_only_so_much(walq):
    client = Broker(walq.serve())
    queue = client.queue("q")
    with pika.BlockingConnection(client.parameters()) as stalled:
        stalled.channel().basic_consume(queue, lambda *_: None)
        client.publish(queue, *[bytes(1_000_000)] * 60)
        until(lambda: walq.stats(queue)["leased"])
        client.linger()
        assert len(client.drain(queue)) > 30
