//! A handler that stays correct when a message is delivered twice.
//!
//! Delivery is at least once: a handler can do its work and die before the ack. So the work
//! carries the message's key, and the system that receives it does each key once. With a database
//! that is a unique column, written in the same transaction as the work.
//!
//! `cargo run --release --example idempotent`

use std::{collections::HashSet, error::Error};

use walq::{Backoff, Lease, Message, QueueConfig, Store};

/// Stands for another system, which a walq transaction cannot reach.
#[derive(Default)]
struct Ledger {
    balance: u64,
    booked: HashSet<String>,
}

impl Ledger {
    fn book(&mut self, payment: &Lease) -> Result<(), Box<dyn Error>> {
        let key = payment.key().ok_or("a payment needs a key")?;
        let amount: u64 = str::from_utf8(payment.body())?.parse()?;
        if self.booked.insert(key.to_owned()) {
            self.balance += amount;
            println!("{key}, attempt {}: booked {amount}", payment.attempt());
        } else {
            println!("{key}, attempt {}: already booked", payment.attempt());
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let config = QueueConfig::new().backoff(Backoff::none());
    let payments = Store::open(dir.path())?.declare("payments", config)?;
    let mut ledger = Ledger::default();

    // The same key covers the producer, which may not know whether its first try got through.
    payments.enqueue(Message::new("100").key("payment-1"))?;
    let again = payments.enqueue(Message::new("100").key("payment-1"))?;
    println!("payment-1 sent twice; duplicate: {}", again.duplicate);
    payments.enqueue(Message::new("25").key("payment-2"))?;

    let payment = payments.lease()?;
    ledger.book(&payment)?;
    drop(payment); // As if the process had died here, after the work and before the ack.

    while payments.stats().totals.acked < 2 {
        let payment = payments.lease()?;
        ledger.book(&payment)?;
        payment.ack()?;
    }

    let deliveries = payments.stats().totals.leased;
    println!("{deliveries} deliveries, balance {}", ledger.balance);
    assert_eq!((deliveries, ledger.balance), (3, 125));
    Ok(())
}
