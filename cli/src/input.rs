//! Reading lines as they arrive, on a thread that works ahead of the store.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::fd::AsFd,
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::signals::Stop;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_PER_BATCH: usize = 4;

/// Some lines, back to back in one buffer. An allocation for each, freed by another thread than
/// made it, would have the two threads queue for the allocator's lock.
#[derive(Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    /// The number of each line, and how many of the bytes are its.
    lines: Vec<(u64, usize)>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// The number in the input of the line at `index`.
    pub fn number(&self, index: usize) -> Option<u64> {
        self.lines.get(index).map(|&(number, _)| number)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = &self.bytes[..];
        self.lines.iter().filter_map(move |&(number, len)| Some((number, rest.split_off(..len)?)))
    }

    /// Short lines cost more in bookkeeping than in bytes.
    fn weight(&self) -> usize {
        self.bytes.len() + 64 * self.len()
    }
}

/// Appends what a line stands for to a buffer. A line that adds nothing is left out.
pub type Convert = Box<dyn Fn(&[u8], &mut Vec<u8>) -> Result<()> + Send>;

pub fn verbatim() -> Convert {
    Box::new(|line, buffer| Ok(buffer.write_all(line)?))
}

/// Standard input without its buffer, which would take more than it is asked for.
pub fn stdin() -> Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned().context("cannot read standard input")?.into())
}

/// An input that a signal ends at the end of a line, leaving the rest for another reader.
struct Source {
    file: File,
    stop: Stop,
    within_line: bool,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const SIGNAL_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        const REST_OF_LINE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
        loop {
            let stopping = self.stop.requested();
            if stopping && !self.within_line {
                return Ok(0);
            }
            let wait = if stopping { REST_OF_LINE } else { SIGNAL_CHECK };
            if poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&wait))? > 0 {
                // Only single bytes can be read without passing the end of the line.
                let most = if stopping { 1 } else { u64::MAX };
                let read = (&self.file).take(most).read(buffer)?;
                self.within_line = buffer[..read].last().is_some_and(|&byte| byte != b'\n');
                return Ok(read);
            } else if stopping {
                return Ok(0);
            }
        }
    }
}

/// The non-empty lines of an input, without their LF or CRLF or a leading byte-order mark.
pub struct Lines {
    chunks: Receiver<Result<Batch>>,
    /// An error that waits until the lines before it have been handed out.
    failure: Option<anyhow::Error>,
    stop: Stop,
}

impl Lines {
    /// A bad or overlong line ends the input with its number. One signal ends it after the lines
    /// that have been read, and a second at once.
    pub fn read(file: File, max_line_bytes: u64, stop: Stop, convert: Convert) -> Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_PER_BATCH);
        let input = Source { file, stop: stop.clone(), within_line: false };
        thread::Builder::new().spawn(move || {
            let mut chunk = Batch::default();
            let reader = BufReader::with_capacity(CHUNK_BYTES, input);
            if let Err(error) = split(reader, max_line_bytes, &convert, &mut chunk, &sender) {
                let _ = sender.send(Ok(chunk));
                let _ = sender.send(Err(error));
            }
        })?;
        Ok(Self { chunks, failure: None, stop })
    }

    /// Waits for a line, and gives it with those that have arrived behind it. `None` is the end.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut batch = loop {
            ensure!(!self.stop.insisted(), "interrupted again; lines that were read may be lost");
            match self.chunks.recv_timeout(Duration::from_millis(200)) {
                Ok(chunk) => break chunk?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
            }
        };
        while batch.weight() < CHUNKS_PER_BATCH * CHUNK_BYTES
            && let Ok(chunk) = self.chunks.try_recv()
        {
            match chunk {
                Ok(chunk) => {
                    batch.bytes.extend(chunk.bytes);
                    batch.lines.extend(chunk.lines);
                }
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(Some(batch))
    }
}

fn split(
    mut reader: BufReader<Source>,
    max_line_bytes: u64,
    convert: &Convert,
    chunk: &mut Batch,
    sender: &SyncSender<Result<Batch>>,
) -> Result<()> {
    const BOM: &[u8] = "\u{feff}".as_bytes();
    let max_raw_bytes = max_line_bytes.saturating_add((BOM.len() + "\r\n".len()) as u64);
    let mut raw = Vec::new();
    for number in 1.. {
        // Nothing is held back while the next read might wait.
        let hand_over = chunk.weight() >= CHUNK_BYTES || !reader.buffer().contains(&b'\n');
        if hand_over && !chunk.lines.is_empty() && sender.send(Ok(std::mem::take(chunk))).is_err() {
            break;
        }
        raw.clear();
        let read = reader.by_ref().take(max_raw_bytes).read_until(b'\n', &mut raw);
        let read = read.context("cannot read the input")?;
        // The signal may have ended the writer too, so a line without its end may be a fragment.
        if !raw.ends_with(b"\n") && reader.get_ref().stop.requested() {
            ensure!(read == 0, "interrupted within line {number}, which is left out");
            bail!("interrupted before line {number}");
        }
        if read == 0 {
            break;
        }
        let mut line = raw.strip_suffix(b"\n").unwrap_or(&raw);
        line = line.strip_suffix(b"\r").unwrap_or(line);
        if number == 1 {
            if line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff") {
                bail!("the input is UTF-16; convert it first, as with `iconv -f UTF-16 -t UTF-8`");
            }
            if !raw.ends_with(b"\n") && line.contains(&b'\r') {
                bail!("the lines end in CR alone; convert them first, as with `tr '\\r' '\\n'`");
            }
            line = line.strip_prefix(BOM).unwrap_or(line);
        }
        ensure!(
            line.len() as u64 <= max_line_bytes,
            "line {number} is longer than {max_line_bytes} bytes; see --max-body-bytes"
        );
        let start = chunk.bytes.len();
        convert(line, &mut chunk.bytes).with_context(|| format!("line {number}"))?;
        if chunk.bytes.len() > start {
            chunk.lines.push((number, chunk.bytes.len() - start));
        }
    }
    Ok(())
}
