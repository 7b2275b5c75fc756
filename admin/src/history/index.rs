//! The history's tables, in one sled tree so that a page of the log and its position are stored in
//! one atomic batch. Whatever a crash takes from the index, it reads from the log again.
//!
//! | Key (numbers are big-endian) | Value |
//! |---|---|
//! | `c` | the [`Cursor`] |
//! | `e` id, serial number | an [`Event`] |
//! | `k` key's length, key, id | nothing |
//! | `t` time, id | nothing; when to see whether the message can be forgotten |
//! | `g` serial number | a [`Gap`] |

use std::{
    io,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use bincode::{Decode, Encode, config};
use sled::Batch;
use walq::Store;

use crate::{Error, Event, Gap, Result, Story, Time, event::LogReader, values::millis};

const CURSOR: &[u8] = b"c";
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const EXPIRY_STEP: usize = 1024;
/// The least time between two looks at a message that is still in the store. Were it only the
/// retention, a backlog could fall due again before one pass over it had ended.
const RECHECK_MS: u64 = 3_600_000;
const MAX_VALUE_BYTES: usize = 1 << 20;

#[derive(Clone, Encode, Decode)]
struct Cursor {
    position: Option<u64>,
    /// The events and gaps recorded so far.
    serial: u64,
    last_event: Option<Time>,
    retention_ms: u64,
}

pub(super) struct Index {
    store: Store,
    db: sled::Db,
    cursor: Cursor,
    log: LogReader,
}

impl From<sled::Error> for Error {
    fn from(error: sled::Error) -> Self {
        Self::refused(format!("the history's index: {error}"))
    }
}

impl Index {
    pub fn open(store: &Store, folder: &Path, log: LogReader) -> Result<Self> {
        let db = open_db(folder)?;
        let week = Duration::from_secs(7 * 24 * 3600);
        let new =
            Cursor { position: None, serial: 0, last_event: None, retention_ms: millis(week) };
        let cursor = db.get(CURSOR)?.map_or(Ok(new), |bytes| decode(&bytes))?;
        if cursor.position > Some(store.end_position().get()) {
            return Err(Error::refused("it is ahead of the log, so it belongs to another store"));
        }
        Ok(Self { store: store.clone(), db, cursor, log })
    }

    pub fn position(&self) -> Option<u64> {
        self.cursor.position
    }

    pub fn set_retention(&mut self, retention: Duration) -> Result<()> {
        let cursor = Cursor { retention_ms: millis(retention), ..self.cursor };
        self.commit(Batch::default(), cursor)?;
        self.db.flush()?;
        Ok(())
    }

    /// Takes in one page of the log. Gives whether there was one.
    pub fn feed(&mut self) -> Result<bool> {
        let mut cursor = self.cursor.clone();
        let page =
            self.log.page(&self.store, Some(cursor.position.unwrap_or(0)), Duration::ZERO)?;
        if cursor.position == Some(page.next) {
            return Ok(false);
        }
        let mut batch = Batch::default();
        if page.reclaimed {
            let to = page.events.first().map_or(self.store.now().into(), |event| event.at);
            cursor.serial += 1;
            batch
                .insert(key(b'g', &[cursor.serial]), encode(&Gap { from: cursor.last_event, to })?);
        }
        for event in &page.events {
            cursor.last_event = Some(event.at);
            let Some(id) = event.id else { continue };
            cursor.serial += 1;
            batch.insert(key(b'e', &[id, cursor.serial]), encode(event)?);
            batch.insert(key(b't', &[event.at.0, id]), &[]);
            if let Some(name) = &event.key {
                batch.insert(name_key(name, &[id]), &[]);
            }
        }
        cursor.position = Some(page.next);
        self.commit(batch, cursor)?;
        Ok(true)
    }

    /// Forgets some of the messages that left the store longer ago than the retention. Gives
    /// whether there may be more.
    pub fn expire(&mut self) -> Result<bool> {
        let now = Time::from(self.store.now()).0;
        let horizon = now.saturating_sub(self.cursor.retention_ms);
        let (mut batch, mut seen) = (Batch::default(), 0);
        for mark in self.db.range(key(b't', &[])..key(b't', &[horizon])).keys().take(EXPIRY_STEP) {
            let mark = mark?;
            let id = last_number(&mark);
            batch.remove(mark);
            seen += 1;
            let events = self.db.scan_prefix(key(b'e', &[id]));
            let Some(last) = self.db.scan_prefix(key(b'e', &[id])).values().next_back() else {
                continue;
            };
            if decode::<Event>(&last?)?.at.0 >= horizon {
                // That event has a mark of its own.
            } else if self.store.message(id.into())?.is_some() {
                batch.insert(key(b't', &[now.max(horizon.saturating_add(RECHECK_MS)), id]), &[]);
            } else {
                for entry in events {
                    let (place, event) = entry?;
                    batch.remove(place);
                    if let Some(name) = decode::<Event>(&event)?.key {
                        batch.remove(name_key(&name, &[id]));
                    }
                }
            }
        }
        for entry in self.db.scan_prefix(b"g") {
            let (place, gap) = entry?;
            if decode::<Gap>(&gap)?.to.0 >= horizon {
                break;
            }
            batch.remove(place);
            seen += 1;
        }
        if seen > 0 {
            self.db.apply_batch(batch)?;
        }
        Ok(seen >= EXPIRY_STEP)
    }

    pub fn story(&self, id: Option<u64>, name: Option<&str>) -> Result<Story> {
        let mut ids = Vec::from_iter(id);
        if let Some(name) = name {
            for link in self.db.scan_prefix(name_key(name, &[])).keys() {
                ids.extend(Some(last_number(&link?)).filter(|&other| Some(other) != id));
            }
        }
        let mut story = Story { events: Vec::new(), gaps: self.values(key(b'g', &[]))? };
        for id in ids {
            story.events.extend(self.values(key(b'e', &[id]))?);
        }
        story.events.sort_by_key(|event| event.position);
        Ok(story)
    }

    fn values<T: Decode<()>>(&self, prefix: Vec<u8>) -> Result<Vec<T>> {
        self.db.scan_prefix(prefix).values().map(|bytes| decode(&bytes?)).collect()
    }

    fn commit(&mut self, mut batch: Batch, cursor: Cursor) -> Result<()> {
        batch.insert(CURSOR, encode(&cursor)?);
        self.db.apply_batch(batch)?;
        self.cursor = cursor;
        Ok(())
    }
}

/// The last holder's threads can keep sled's lock for a moment after it has let go of the store.
/// sled reports a lock that is taken as an I/O error of no particular kind.
fn open_db(folder: &Path) -> sled::Result<sled::Db> {
    let start = Instant::now();
    loop {
        match sled::Config::new().path(folder).cache_capacity(8 << 20).open() {
            Err(sled::Error::Io(error))
                if error.kind() == io::ErrorKind::Other && start.elapsed() < LOCK_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            opened => return opened,
        }
    }
}

fn key(table: u8, numbers: &[u64]) -> Vec<u8> {
    std::iter::once(table).chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
}

fn name_key(name: &str, ids: &[u64]) -> Vec<u8> {
    let mut key = key(b'k', &[name.len() as u64]);
    key.extend(name.bytes().chain(ids.iter().flat_map(|id| id.to_be_bytes())));
    key
}

fn last_number(key: &[u8]) -> u64 {
    key.last_chunk().copied().map_or(0, u64::from_be_bytes)
}

fn encode(value: &impl Encode) -> Result<Vec<u8>> {
    bincode::encode_to_vec(value, config::standard()).map_err(Error::refused)
}

fn decode<T: Decode<()>>(bytes: &[u8]) -> Result<T> {
    let config = config::standard().with_limit::<MAX_VALUE_BYTES>();
    Ok(bincode::decode_from_slice(bytes, config).map_err(Error::refused)?.0)
}
