//! Values stored as JSON.

mod common;

use std::collections::BTreeMap;

use common::*;
use futures_lite::future::block_on;
use serde::{Deserialize, Serialize};
use walq::{Error, Lease, Message, Reason, TypedQueue, Worker};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    number: u32,
}

#[test]
fn a_value_is_stored_as_readable_json_and_comes_back() -> Test {
    through_upsets(no_backoff(), |rig| {
        let orders = rig.jobs.typed();
        orders.enqueue(&Order { number: 1 })?;
        orders.enqueue_batch(&[Order { number: 2 }])?;
        block_on(orders.enqueue_async(&Order { number: 3 }))?;
        block_on(orders.enqueue_batch_async(&[Order { number: 4 }]))?;
        rig.upset()?;
        assert_eq!(bodies(&rig.jobs)?[0], r#"{"number":1}"#);
        for number in 1..=4 {
            let (order, lease) = rig.jobs.typed::<Order>().lease()?;
            assert_eq!(order, Order { number });
            lease.ack()?;
        }
        Ok(())
    })
}

#[test]
fn a_body_that_does_not_decode_dies_intact_and_the_consumer_carries_on() -> Test {
    type Call = fn(&TypedQueue<Order>) -> walq::Result<Option<(Order, Lease)>>;
    let calls: [Call; 4] = [
        |orders| orders.lease().map(Some),
        |orders| orders.try_lease(),
        |orders| orders.lease_timeout(PATIENCE),
        |orders| block_on(orders.lease_async()).map(Some),
    ];
    let strangers = [b"\xff\x00".to_vec(), br#"{"number":"one"}"#.to_vec(), vec![b'['; 100_000]];
    for call in calls {
        let mut rig = Rig::new(no_backoff())?;
        rig.jobs.enqueue_batch(strangers.clone())?;
        rig.jobs.typed().enqueue(&Order { number: 7 })?;
        let (order, lease) = call(&rig.jobs.typed())?.ok_or("it gave up")?;
        assert_eq!(order.number, 7);
        lease.ack()?;
        rig.power_cut()?;

        let letters = letters(&rig.jobs)?;
        assert!(letters.iter().map(|letter| letter.body()).eq(strangers.iter()));
        assert!(letters.iter().all(|letter| letter.reason == Reason::Undecodable));
        assert!(letters[1].error.as_ref().is_some_and(|error| error.contains("expected u32")));
        assert!(rig.jobs.typed::<Order>().lease_timeout(MS)?.is_none());
    }
    Ok(())
}

#[test]
fn a_worker_decodes_and_hands_on_values() -> Test {
    let rig = Rig::new(no_backoff())?;
    let numbers = rig.store.queue("numbers")?.typed::<u32>();
    rig.jobs.enqueue_batch([Message::new("nonsense"), Message::json(&Order { number: 7 })?])?;
    Worker::new(&rig.jobs).until_empty().run(|job| {
        let order: Order = job.json()?;
        job.enqueue_on_ack(numbers.queue(), Message::json(&order.number)?);
        Ok(())
    })?;
    assert_eq!(only_letter(&rig.jobs).reason, Reason::Undecodable);
    assert_eq!(numbers.lease()?.0, 7);
    Ok(())
}

#[test]
fn a_transaction_takes_typed_leases_and_values() -> Test {
    let rig = Rig::new(no_backoff())?;
    let orders = rig.jobs.typed::<Order>();
    orders.enqueue(&Order { number: 1 })?;
    let (order, lease) = orders.lease()?;
    let mut step = rig.store.transaction();
    step.ack(lease).enqueue(orders.queue(), Message::json(&Order { number: order.number + 1 })?);
    step.commit()?;
    assert_eq!(drain(&rig.jobs)?, [r#"{"number":2}"#]);
    Ok(())
}

#[test]
fn a_value_that_json_cannot_express_is_refused_with_its_whole_batch() -> Test {
    let rig = Rig::new(no_backoff())?;
    let batch = [BTreeMap::new(), BTreeMap::from([((1, 2), 3)])];
    assert_err!(rig.jobs.typed().enqueue_batch(&batch), Error::Invalid { .. });
    assert_eq!(census(&rig.jobs), "empty");
    Ok(())
}

#[test]
fn a_float_comes_back_bit_for_bit() -> Test {
    let rig = Rig::new(no_backoff())?;
    let sent: Vec<f64> = (1..1000).map(|n| f64::from(n).sqrt() * 1e-30).collect();
    let floats = rig.jobs.typed::<Vec<f64>>();
    floats.enqueue(&sent)?;
    assert_eq!(floats.lease()?.0, sent);
    Ok(())
}
