//! A queue in a sled tree.

use std::{fs::File, ops::Range, path::Path};

use anyhow::{Context, Result};
use walq::Durability;

use super::{Backend, body_key, ids_between, lease_key, lease_value};

pub struct Sled {
    db: sled::Db,
    /// sled's own file. On Linux its `flush` stops at `sync_file_range`, which is not durable.
    to_sync: Option<File>,
}

impl Backend for Sled {
    fn open(dir: &Path, durability: Durability) -> Result<(Self, Range<u64>)> {
        let config = sled::Config::new().mode(sled::Mode::HighThroughput).flush_every_ms(None);
        let db = config.path(dir).open()?;
        let synced = durability == Durability::PowerLoss;
        let to_sync = synced.then(|| File::open(dir.join("db"))).transpose()?;
        let [first, last] = [db.first()?, db.last()?].map(|entry| entry.map(|(key, _)| key));
        Ok((Sled { db, to_sync }, ids_between(first.as_deref(), last.as_deref())))
    }

    fn commit(&self, first: u64, bodies: &[&[u8]], acks: &[u64]) -> Result<()> {
        // A batch takes a global lock, so it is used only where atomicity needs it.
        match bodies {
            [] => {}
            [body] => _ = self.db.insert(body_key(first), *body)?,
            _ => {
                let mut batch = sled::Batch::default();
                (first..).zip(bodies).for_each(|(id, body)| batch.insert(&body_key(id), *body));
                self.db.apply_batch(batch)?;
            }
        }
        for &id in acks {
            self.db.remove(lease_key(id))?;
            self.db.remove(body_key(id))?;
        }
        // Nothing less than a flush hands sled's buffer to the operating system.
        self.db.flush()?;
        Ok(self.to_sync.as_ref().map_or(Ok(()), File::sync_data)?)
    }

    fn lease(&self, ids: Range<u64>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let lease = lease_value();
        for id in ids {
            self.db.insert(lease_key(id), &lease)?;
            visit(&self.db.get(body_key(id))?.context("sled lost a message")?);
        }
        Ok(())
    }
}
