"""Fixtures. `broker` talks to AMQP_URL if that is set, and otherwise to a walq of its own."""

import os

import pytest

from broker import Broker
from processes import Walq


@pytest.fixture(scope="session")
def amqp_url(tmp_path_factory):
    own = Walq(tmp_path_factory.mktemp("shared"))
    yield os.environ.get("AMQP_URL") or own.serve()
    own.kill()


@pytest.fixture
def broker(amqp_url):
    client = Broker(amqp_url)
    yield client
    client.close()


@pytest.fixture
def walq(tmp_path):
    store = Walq(tmp_path)
    yield store
    store.kill()
