//! A peer behind one writer thread, which merges the calls that are waiting into one commit.

use std::{
    collections::VecDeque,
    ops::Range,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use walq::Durability;
use walq_benches::{body::Tally, workload::System};

use super::{Backend, Ready};

type Leased = Vec<(u64, Vec<u8>)>;

enum Call {
    Enqueue(Vec<&'static [u8]>, oneshot::Sender<()>),
    Lease(usize, oneshot::Sender<Leased>),
    Ack(Vec<u64>, oneshot::Sender<()>),
    Close,
}

pub struct Grouped {
    calls: mpsc::Sender<Call>,
    writer: Option<thread::JoinHandle<()>>,
}

impl Grouped {
    pub fn open<B: Backend>(dir: &Path, durability: Durability) -> Result<Self> {
        let (backend, ids) = B::open(dir, durability)?;
        let (calls, inbox) = mpsc::channel();
        let writer = thread::spawn(move || {
            if let Err(error) = write(&backend, ids, &inbox) {
                eprintln!("the writer thread failed: {error:#}");
            }
        });
        Ok(Grouped { calls, writer: Some(writer) })
    }

    fn call<T>(&self, call: impl FnOnce(oneshot::Sender<T>) -> Call) -> oneshot::Receiver<T> {
        let (reply, receiver) = oneshot::channel();
        // If the writer has failed, the reply is dropped and the caller sees that.
        let _ = self.calls.send(call(reply));
        receiver
    }

    fn ack(&self, leased: Leased) -> (Tally, oneshot::Receiver<()>) {
        let mut tally = Tally::default();
        leased.iter().for_each(|(_, body)| tally.receive(body));
        (tally, self.call(|reply| Call::Ack(leased.iter().map(|(id, _)| *id).collect(), reply)))
    }
}

impl Drop for Grouped {
    fn drop(&mut self) {
        let _ = self.calls.send(Call::Close);
        let _ = self.writer.take().map(thread::JoinHandle::join);
    }
}

impl System for Grouped {
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()> {
        Ok(self.call(|reply| Call::Enqueue(bodies.to_vec(), reply)).blocking_recv()?)
    }

    fn consume(&self, max: usize) -> Result<Tally> {
        let (tally, acked) = self.ack(self.call(|reply| Call::Lease(max, reply)).blocking_recv()?);
        acked.blocking_recv()?;
        Ok(tally)
    }

    async fn enqueue_async(self: &Arc<Self>, body: &'static [u8]) -> Result<()> {
        Ok(self.call(|reply| Call::Enqueue(vec![body], reply)).await?)
    }

    async fn consume_async(self: &Arc<Self>) -> Result<Tally> {
        let (tally, acked) = self.ack(self.call(|reply| Call::Lease(1, reply)).await?);
        acked.await?;
        Ok(tally)
    }
}

/// The calls that the writer has taken and not yet answered.
#[derive(Default)]
struct Group {
    bodies: Vec<&'static [u8]>,
    acks: Vec<u64>,
    committers: Vec<oneshot::Sender<()>>,
    consumers: VecDeque<(usize, oneshot::Sender<Leased>)>,
    closed: bool,
}

impl Group {
    fn add(&mut self, call: Call) {
        match call {
            Call::Enqueue(bodies, reply) => {
                self.bodies.extend(bodies);
                self.committers.push(reply);
            }
            Call::Ack(ids, reply) => {
                self.acks.extend(ids);
                self.committers.push(reply);
            }
            Call::Lease(max, reply) => self.consumers.push_back((max, reply)),
            Call::Close => self.closed = true,
        }
    }

    fn serve_consumers(&mut self, backend: &impl Backend, ready: &mut Ready) -> Result<()> {
        let wanted = self.consumers.iter().map(|(max, _)| max).sum();
        let Some(ids) = ready.take(wanted).filter(|ids| !ids.is_empty()) else { return Ok(()) };
        let mut bodies = Vec::new();
        backend.lease(ids.clone(), |body| bodies.push(body.to_vec()))?;
        let mut leased = ids.zip(bodies).peekable();
        while leased.peek().is_some() {
            let (max, reply) = self.consumers.pop_front().context("more bodies than leases")?;
            let _ = reply.send(leased.by_ref().take(max).collect());
        }
        Ok(())
    }
}

fn write(backend: &impl Backend, ids: Range<u64>, inbox: &mpsc::Receiver<Call>) -> Result<()> {
    let (mut next_id, mut ready, mut group) = (ids.end, Ready::default(), Group::default());
    ready.push(ids);
    while !group.closed {
        if group.consumers.is_empty() || ready.0.is_empty() {
            group.add(inbox.recv()?);
        }
        // Leases go first, so that none waits for a sync and their acks can join this commit.
        inbox.try_iter().for_each(|call| group.add(call));
        group.serve_consumers(backend, &mut ready)?;
        inbox.try_iter().for_each(|call| group.add(call));
        if !group.committers.is_empty() {
            backend.commit(next_id, &group.bodies, &group.acks)?;
            let first = next_id;
            next_id += group.bodies.len() as u64;
            ready.push(first..next_id);
            group.bodies.clear();
            group.acks.clear();
            group.committers.drain(..).for_each(|reply| _ = reply.send(()));
        }
    }
    Ok(())
}
