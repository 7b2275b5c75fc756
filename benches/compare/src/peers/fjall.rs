//! A queue in a fjall keyspace.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result};
use fjall::{Database, Guard, Keyspace, KeyspaceCreateOptions, PersistMode};
use walq::Durability;

use super::{Backend, body_key, ids_between, lease_key, lease_value};

/// fjall is built without compression, which could only cost time on these bodies. Smaller
/// memtables and key-value separation were both slower than its defaults.
pub struct Fjall {
    db: Database,
    messages: Keyspace,
    persist: PersistMode,
}

impl Backend for Fjall {
    fn open(dir: &Path, durability: Durability) -> Result<(Self, Range<u64>)> {
        let db = Database::builder(dir).open()?;
        let options = || KeyspaceCreateOptions::default().expect_point_read_hits(true);
        let messages = db.keyspace("messages", options)?;
        let first = messages.first_key_value().map(Guard::key).transpose()?;
        let last = messages.last_key_value().map(Guard::key).transpose()?;
        let persist = match durability {
            Durability::PowerLoss => PersistMode::SyncData,
            Durability::ProcessCrash => PersistMode::Buffer,
        };
        Ok((Fjall { db, messages, persist }, ids_between(first.as_deref(), last.as_deref())))
    }

    fn commit(&self, first: u64, bodies: &[&[u8]], acks: &[u64]) -> Result<()> {
        let mut batch = self.db.batch().durability(Some(self.persist));
        for (id, body) in (first..).zip(bodies) {
            batch.insert(&self.messages, body_key(id), *body);
        }
        for &id in acks {
            batch.remove(&self.messages, body_key(id));
            batch.remove(&self.messages, lease_key(id));
        }
        Ok(batch.commit()?)
    }

    fn lease(&self, ids: Range<u64>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let lease = lease_value();
        let mut batch = self.db.batch().durability(Some(PersistMode::Buffer));
        for id in ids {
            batch.insert(&self.messages, lease_key(id), lease);
            visit(&self.messages.get(body_key(id))?.context("fjall lost a message")?);
        }
        Ok(batch.commit()?)
    }
}
