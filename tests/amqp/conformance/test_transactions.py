"""Transactions: publishes and acknowledgements that wait for a commit."""


def transactional(broker):
    channel = broker.conn.channel()
    channel.tx_select()
    return channel


def test_publishes_appear_at_commit_and_not_after_rollback(broker):
    queue, channel = broker.queue("q"), transactional(broker)
    channel.basic_publish("", queue, b"rolled back")
    channel.tx_rollback()
    for body in (b"1", b"2"):
        channel.basic_publish("", queue, body)
    channel.basic_qos(prefetch_count=0)
    assert broker.depth(queue) == 0
    channel.tx_commit()
    channel.basic_publish("", queue, b"never committed")
    channel.close()
    assert broker.drain(queue) == [b"1", b"2"]


def test_rolled_back_ack_leaves_the_message_unacknowledged(broker):
    queue, channel = broker.queue("q"), transactional(broker)
    broker.publish(queue, b"1", b"2", b"3")
    tags = [broker.get(queue, channel).tag for _ in range(3)]
    channel.basic_ack(tags[1], multiple=True)
    channel.tx_rollback()
    assert broker.depth(queue) == 0
    channel.basic_ack(tags[0])
    channel.tx_commit()
    channel.basic_ack(tags[2])
    channel.close()
    broker.wait_depth(queue, 2)
    assert broker.drain(queue) == [b"2", b"3"]


def test_reject_waits_for_the_commit(broker):
    (work, dead), channel = broker.queue_with_dlq(), transactional(broker)
    broker.publish(work, b"m")
    channel.basic_reject(broker.get(work, channel).tag, requeue=False)
    broker.linger()
    assert broker.depth(dead) == 0
    channel.tx_commit()
    assert broker.get(dead).body == b"m"


def test_unroutable_mandatory_message_is_returned_at_commit(broker):
    queue, channel, returned = broker.queue("q"), transactional(broker), []
    channel.add_on_return_callback(lambda _c, _m, _p, body: returned.append(body))
    channel.basic_publish("", broker.name("nowhere"), b"returned", mandatory=True)
    channel.basic_publish("", broker.name("nowhere"), b"dropped")
    channel.basic_publish("", queue, b"routed", mandatory=True)
    channel.tx_commit()
    assert broker.wait(lambda: returned) == [b"returned"]
    assert broker.drain(queue) == [b"routed"]


def test_transactions_need_selecting_and_exclude_confirms(broker):
    for misuse in (
        lambda c: c.tx_commit(),
        lambda c: c.tx_rollback(),
        lambda c: (c.confirm_delivery(), c.tx_select()),
        lambda c: (c.tx_select(), c.confirm_delivery()),
    ):
        with broker.refused(406) as channel:
            misuse(channel)
