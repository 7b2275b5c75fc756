//! A queue in one SQLite table.

use std::{ops::Range, path::Path};

use anyhow::Result;
use parking_lot::Mutex;
use rusqlite::Connection;
use walq::Durability;

use super::{Backend, deadline_ms, now_ms};

const _: &str =
    env!("LIBSQLITE3_FLAGS", "run cargo in benches/compare, whose settings tune SQLite");

/// One connection with an exclusive lock is faster than several, since only one can write anyway.
/// A lease leaves the row's size as it was, so SQLite updates it in place and keeps the body.
const SETUP: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA cache_size = -65536;
    CREATE TABLE IF NOT EXISTS messages (
        id INTEGER PRIMARY KEY, visible_at INTEGER, attempts INTEGER, body BLOB
    );";

/// Takes the WAL file to its working size, as use would: appending to it halves the rate of syncs.
const GROW_WAL: &str = "
    CREATE TABLE filler AS SELECT zeroblob(24 << 20);
    DROP TABLE filler;
    VACUUM;
    PRAGMA wal_checkpoint(RESTART);";

pub struct Sqlite {
    connection: Mutex<Connection>,
    durability: Durability,
}

/// In WAL mode, `NORMAL` syncs only at a checkpoint, and survives the death of the process.
const UNSYNCED: &str = "PRAGMA synchronous = NORMAL";
const SYNCED: &str = "PRAGMA synchronous = FULL";

impl Backend for Sqlite {
    fn open(dir: &Path, durability: Durability) -> Result<(Self, Range<u64>)> {
        let db = Connection::open(dir.join("queue.db"))?;
        // Small pages are faster only when no sync hides the cost of writing them.
        let page_bytes = if durability == Durability::PowerLoss { 4096 } else { 1024 };
        db.pragma_update(None, "page_size", page_bytes)?;
        db.execute_batch(SETUP)?;
        db.pragma_update(None, "wal_autocheckpoint", (16 << 20) / page_bytes)?;
        db.execute_batch(if durability == Durability::PowerLoss { SYNCED } else { UNSYNCED })?;
        let ends = "SELECT ifnull((SELECT min(id) FROM messages), 0),
                           ifnull((SELECT max(id) + 1 FROM messages), 0)";
        let (first, end): (i64, i64) = db.query_row(ends, [], |row| row.try_into())?;
        if first == end {
            db.execute_batch(GROW_WAL)?;
        }
        Ok((Sqlite { connection: Mutex::new(db), durability }, first as u64..end as u64))
    }

    fn commit(&self, first: u64, bodies: &[&[u8]], acks: &[u64]) -> Result<()> {
        let (db, now) = (self.connection.lock(), now_ms());
        let runs = acks.chunk_by(|a, b| a + 1 == *b);
        let several = bodies.len() + runs.clone().count() > 1;
        if several {
            db.prepare_cached("BEGIN")?.execute([])?;
        }
        if !bodies.is_empty() {
            let mut insert = db.prepare_cached("INSERT INTO messages VALUES (?, ?, 0, ?)")?;
            for (id, body) in (first as i64..).zip(bodies) {
                insert.execute((id, now, body))?;
            }
        }
        for run in runs {
            db.prepare_cached("DELETE FROM messages WHERE id BETWEEN ? AND ?")?
                .execute([run[0] as i64, run[run.len() - 1] as i64])?;
        }
        if several {
            db.prepare_cached("COMMIT")?.execute([])?;
        }
        Ok(())
    }

    fn lease(&self, ids: Range<u64>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let db = self.connection.lock();
        let (first, end) = (ids.start as i64, ids.end as i64);
        let synced = self.durability == Durability::PowerLoss;
        if synced {
            db.execute_batch(UNSYNCED)?;
        }
        let update = "UPDATE messages SET visible_at = ?, attempts = attempts + 1
                      WHERE id >= ? AND id < ?";
        db.prepare_cached(update)?.execute([deadline_ms(), first, end])?;
        if synced {
            db.execute_batch(SYNCED)?;
        }
        let mut select = db.prepare_cached("SELECT body FROM messages WHERE id >= ? AND id < ?")?;
        let mut rows = select.query([first, end])?;
        while let Some(row) = rows.next()? {
            visit(row.get_ref(0)?.as_blob()?);
        }
        Ok(())
    }
}
