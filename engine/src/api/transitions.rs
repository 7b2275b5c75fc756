//! Reading and following the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::transition::expand;
use crate::bell::block_on_with_alarm;
use crate::ids::QueueId;
use crate::log::files::Files;
use crate::log::frame::FILE_HEADER;
use crate::log::reader::Reader;
use crate::runtime::Core;
use crate::state::State;
use crate::state::record::{Record, Records};
use crate::time::Time;
use crate::{Error, Position, Result, Store, Transition, TransitionKind};

/// A call to [`Transitions::read`] stops at the first commit that brings it to this many.
const BATCH: usize = 4096;

/// The durable transitions of a store, in order.
///
/// As an iterator, it ends where the durable log does, unless it [follows](Self::follow). While it
/// exists, the store keeps the log that it has yet to read, up to twice
/// [`checkpoint_bytes`](crate::Options::checkpoint_bytes) and as far as there is room. A reader
/// that falls further behind gets [`Error::Reclaimed`].
///
/// ```
/// # use walq::TransitionKind;
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = walq::Store::open(dir.path())?;
/// # let jobs = store.queue("jobs")?;
/// let transitions = store.transitions(store.end_position())?;
/// jobs.enqueue("order 42")?;
/// jobs.lease()?.reject("no such customer")?;
///
/// for transition in transitions.follow() {
///     if let TransitionKind::Died { reason, .. } = transition?.kind {
///         println!("alert: a message died as {reason}");
///         break;
///     }
/// }
/// # Ok::<(), walq::Error>(())
/// ```
pub struct Transitions {
    files: Arc<Files>,
    source: Source,
    names: BTreeMap<QueueId, Arc<str>>,
    /// The next frame to read. The store looks at it when it reclaims.
    next: Arc<AtomicU64>,
    /// A frame has been read since the caller chose the position.
    on_track: bool,
    reader: Option<Reader>,
    unread: VecDeque<Transition>,
    follows: bool,
    failed: bool,
}

pub(crate) enum Source {
    Live(Arc<Core>),
    /// A closed store whose log ends here.
    Closed(Position),
    /// A store that this error keeps from opening. Its log is read as far as it goes.
    Damaged(Error),
}

impl std::fmt::Debug for Transitions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transitions").field("resume_at", &self.resume_at()).finish_non_exhaustive()
    }
}

impl Store {
    /// The transitions from a position that this store gave; the default position is the start.
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] if the log no longer reaches back that far.
    pub fn transitions(&self, from: Position) -> Result<Transitions> {
        let core = self.core();
        let mut transitions = Transitions::new(
            core.log.files.clone(),
            Source::Live(core.clone()),
            &core.look().state,
        );
        core.reclaimed.followers.lock().push(Arc::downgrade(&transitions.next));
        transitions.seek(from).map(|()| transitions)
    }

    /// The oldest position that the log still has.
    pub fn first_position(&self) -> Position {
        self.core().log.files.first_position()
    }

    /// Where the durable log ends.
    pub fn end_position(&self) -> Position {
        self.core().log.durable()
    }
}

impl Transitions {
    pub(crate) fn new(files: Arc<Files>, source: Source, state: &State) -> Self {
        Self {
            next: Arc::new(files.first_position().0.into()),
            files,
            source,
            names: state.names.iter().map(|(name, id)| (*id, name.clone())).collect(),
            on_track: true,
            reader: None,
            unread: VecDeque::new(),
            follows: false,
            failed: false,
        }
    }

    /// Makes the iterator wait for more. When the store closes, its last item is [`Error::Closed`].
    #[must_use]
    pub fn follow(self) -> Self {
        Self { follows: true, ..self }
    }

    /// Where to resume without missing anything. If a commit has been read in part, that part
    /// comes again; after [`read`](Self::read), nothing does.
    pub fn resume_at(&self) -> Position {
        self.unread.front().map_or(self.cursor(), |transition| transition.position)
    }

    fn cursor(&self) -> Position {
        Position(self.next.load(Relaxed))
    }

    fn end(&self) -> Position {
        match &self.source {
            Source::Live(core) => core.log.durable(),
            Source::Closed(end) => *end,
            Source::Damaged(_) => Position(u64::MAX),
        }
    }

    /// Goes on from another position, or gives [`Error::Reclaimed`].
    pub fn seek(&mut self, to: Position) -> Result<()> {
        let (to, oldest) =
            (to.max(Position::new(1, FILE_HEADER as u32)), self.files.first_position());
        if to < oldest {
            return Err(Error::Reclaimed { oldest });
        }
        if to > self.end() {
            return Err(Error::invalid(format!(
                "position {to} is past the end of this store's log"
            )));
        }
        self.next.store(to.0, Relaxed);
        self.unread.clear();
        (self.on_track, self.reader, self.failed) = (to == oldest || to == self.end(), None, false);
        Ok(())
    }

    /// The next whole commits. If there is none, waits for one for up to `timeout`.
    pub fn read(&mut self, timeout: Duration) -> Result<Vec<Transition>> {
        self.fill(Instant::now().checked_add(timeout))?;
        Ok(self.unread.drain(..).collect())
    }

    fn fill(&mut self, deadline: Option<Instant>) -> Result<()> {
        loop {
            while self.unread.len() < BATCH && self.cursor() < self.end() {
                match self.read_frame() {
                    // What has been read is given first. The next call meets the error again.
                    Err(_) if !self.unread.is_empty() => break,
                    read => read?,
                }
            }
            let Source::Live(core) = &self.source else { return Ok(()) };
            let late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if !self.unread.is_empty() || (late() && core.log.check().is_ok()) {
                return Ok(());
            }
            let more = std::future::poll_fn(|context| {
                if core.log.durable() > self.cursor() {
                    return Poll::Ready(Ok(()));
                }
                core.log.check()?;
                core.log.watch(self.cursor(), context.waker());
                if late() { Poll::Ready(Ok(())) } else { Poll::Pending }
            });
            block_on_with_alarm(std::pin::pin!(more), deadline)?;
        }
    }

    fn read_frame(&mut self) -> Result<()> {
        let (at, end) = (self.cursor(), self.end());
        // Held for the read, so that the segment is not recycled under it.
        let file = self.files.get(at.file());
        let mut reader = match (self.reader.take(), &file, &self.source) {
            (_, None, Source::Damaged(damage)) => return Err(damage.clone()),
            (_, None, _) => return Err(Error::Reclaimed { oldest: self.files.first_position() }),
            (Some(reader), ..) if reader.position() == at => reader,
            (_, Some(file), _) => self.files.reader(file)?,
        };
        reader.offset = at.offset();
        reader.limit = if end.file() == at.file() { end.offset() } else { reader.header.size };
        let Some(frame) = reader.next()? else {
            return Err(match &self.source {
                Source::Damaged(damage) => damage.clone(),
                // Another process may have opened the store since, and recycled the segment.
                Source::Live(core) if core.is_closed() => Error::Closed,
                _ if self.on_track => reader.damage(),
                _ => Error::invalid(format!("no intact commit starts at position {at}")),
            });
        };
        let (sealed, known) = (frame.stamp.seal, self.unread.len());
        if let Err(fault) = if sealed { Ok(()) } else { self.expand(Records::of(&frame), at) } {
            self.unread.truncate(known);
            return Err(reader.file.corrupt(at.offset(), fault));
        }
        let next = if sealed {
            Position::new(at.file() + 1, FILE_HEADER as u32)
        } else {
            reader.position()
        };
        self.next.store(next.0, Relaxed);
        (self.on_track, self.reader) = (true, Some(reader));
        Ok(())
    }

    fn expand(&mut self, records: Records, position: Position) -> Result<(), &'static str> {
        let mut now = Time::default();
        for logged in records {
            let logged = logged?;

            let (blob, names, unread) = (logged.parts(), &mut self.names, &mut self.unread);
            if let Record::Declare { queue, name, .. } = &logged.record {
                names.insert(*queue, name.clone());
            }
            let mut emit = |queue: QueueId, id, kind| {
                let queue =
                    names.entry(queue).or_insert_with(|| format!("#{}", queue.0).into()).clone();
                unread.push_back(Transition { position, at: now.into(), queue, id, kind });
            };
            match logged.record {
                Record::Time(time) => now = time,
                Record::Queue(queue, event) => {
                    expand(event, blob, now, |id, kind| emit(queue, id, kind))
                }
                Record::Declare { queue, .. } => emit(queue, None, TransitionKind::Declared),
                Record::Delete(queue) => {
                    emit(queue, None, TransitionKind::Deleted);
                    self.names.remove(&queue);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Iterator for Transitions {
    type Item = Result<Transition>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.unread.is_empty() && !self.failed {
            match self.fill((!self.follows).then(Instant::now)) {
                Err(Error::Closed) if !self.follows && self.cursor() >= self.end() => {}
                Err(error) => {
                    self.failed = true;
                    return Some(Err(error));
                }
                Ok(()) => {}
            }
        }
        self.unread.pop_front().map(Ok)
    }
}
