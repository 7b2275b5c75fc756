//! Reading lines as they arrive, on a thread that works ahead of the store.

use std::{
    io::{BufRead, BufReader, Read},
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::signals::Stop;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_PER_BATCH: usize = 4;

/// Parsed lines, and the number of each.
pub struct Batch<T> {
    pub items: Vec<T>,
    pub numbers: Vec<u64>,
    bytes: usize,
}

impl<T> Batch<T> {
    fn new() -> Self {
        Self { items: Vec::new(), numbers: Vec::new(), bytes: 0 }
    }
}

/// The non-empty lines of an input, without their LF or CRLF or a leading byte-order mark.
pub struct Lines<T> {
    chunks: Receiver<Result<Batch<T>>>,
    /// An error that waits until the lines before it have been handed out.
    failure: Option<anyhow::Error>,
    stop: Stop,
}

impl<T: Send + 'static> Lines<T> {
    /// `parse` may leave a line out. A bad or overlong line ends the input with its number.
    pub fn read(
        input: impl Read + Send + 'static,
        max_line_bytes: u64,
        stop: Stop,
        parse: impl Fn(&[u8]) -> Result<Option<T>> + Send + 'static,
    ) -> Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_PER_BATCH);
        thread::Builder::new().spawn(move || {
            let mut chunk = Batch::new();
            let reader = BufReader::with_capacity(CHUNK_BYTES, input);
            if let Err(error) = split(reader, max_line_bytes, parse, &mut chunk, &sender) {
                let _ = sender.send(Ok(chunk));
                let _ = sender.send(Err(error));
            }
        })?;
        Ok(Self { chunks, failure: None, stop })
    }

    /// Waits for a line, and gives it with those that have arrived behind it. `None` is the end.
    pub fn next_batch(&mut self) -> Result<Option<Batch<T>>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut batch = loop {
            ensure!(!self.stop.requested(), "interrupted before the end of the input");
            match self.chunks.recv_timeout(Duration::from_millis(200)) {
                Ok(chunk) => break chunk?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
            }
        };
        while batch.bytes < CHUNKS_PER_BATCH * CHUNK_BYTES
            && let Ok(chunk) = self.chunks.try_recv()
        {
            match chunk {
                Ok(chunk) => {
                    batch.items.extend(chunk.items);
                    batch.numbers.extend(chunk.numbers);
                    batch.bytes += chunk.bytes;
                }
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(Some(batch))
    }
}

fn split<T>(
    mut reader: BufReader<impl Read>,
    max_line_bytes: u64,
    parse: impl Fn(&[u8]) -> Result<Option<T>>,
    chunk: &mut Batch<T>,
    sender: &SyncSender<Result<Batch<T>>>,
) -> Result<()> {
    const BOM: &[u8] = "\u{feff}".as_bytes();
    // Short lines cost more in bookkeeping than in bytes.
    const LINE_OVERHEAD: usize = 64;
    let max_raw_bytes = max_line_bytes.saturating_add((BOM.len() + "\r\n".len()) as u64);
    let mut raw = Vec::new();
    for number in 1.. {
        // Nothing is held back while the next read might wait.
        let hand_over = chunk.bytes >= CHUNK_BYTES || !reader.buffer().contains(&b'\n');
        if hand_over
            && !chunk.items.is_empty()
            && sender.send(Ok(std::mem::replace(chunk, Batch::new()))).is_err()
        {
            break;
        }
        raw.clear();
        let read = reader.by_ref().take(max_raw_bytes).read_until(b'\n', &mut raw);
        if read.context("cannot read the input")? == 0 {
            break;
        }
        let mut line = raw.strip_suffix(b"\n").unwrap_or(&raw);
        line = line.strip_suffix(b"\r").unwrap_or(line);
        if number == 1 {
            if line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff") {
                bail!("the input is UTF-16; convert it first, as with `iconv -f UTF-16 -t UTF-8`");
            }
            line = line.strip_prefix(BOM).unwrap_or(line);
        }
        ensure!(
            line.len() as u64 <= max_line_bytes,
            "line {number} is longer than {max_line_bytes} bytes; see --max-body-bytes"
        );
        if !line.is_empty()
            && let Some(item) = parse(line).with_context(|| format!("line {number}"))?
        {
            chunk.items.push(item);
            chunk.numbers.push(number);
            chunk.bytes += line.len() + LINE_OVERHEAD;
        }
    }
    Ok(())
}
