//! Opening a valid store whose bytes were changed as a fuzzer's input says.
//!
//! With its checksums made good again, a store may hold anything, so all that is asked then is no
//! panic, no hang and no huge allocation. Otherwise no body may change in silence.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use walq::sim::SimDisk;
use walq::{ExchangeKind, ManualClock, Message, Options, QueueConfig, Select, Store};

use crate::body::{body, number_of};

const PATH: &str = "/store";

type Files = BTreeMap<String, Vec<u8>>;

/// The bytes of each file in a directory.
pub(crate) fn contents(disk: &SimDisk, dir: &str) -> Files {
    let read = |(name, _)| Some((disk.read(format!("{dir}/{name}")).ok()?, name));
    disk.list(dir)
        .into_iter()
        .flatten()
        .filter_map(read)
        .map(|(bytes, name)| (name, bytes))
        .collect()
}

fn options(disk: &SimDisk, clock: &ManualClock) -> Options {
    let options = Options::new().disk(disk.clone()).clock(clock.clone()).background(false);
    options.segment_bytes(4096).checkpoint_bytes(4096)
}

/// Gives messages in every state, and a record of nearly every kind.
fn work(store: &Store, round: u64) -> walq::Result<()> {
    let minute = Duration::from_secs(60);
    let config = QueueConfig::new().max_length(50).max_dead_letters(9).ttl(minute * 9);
    let jobs = store.declare("jobs", config.dead_letter_exchange("failures"))?;
    let parked = store.queue("parked")?;
    store.declare_exchange("failures", ExchangeKind::Topic)?;
    store.bind("failures", "parked", "#")?;
    let message = |number| Message::new(body(round * 10 + number, 24));
    jobs.enqueue_batch((0..4).map(message))?;
    jobs.enqueue(message(4).key(format!("key {round}")).priority(3).header("name", "value"))?;
    jobs.enqueue_batch([message(5).group("g"), message(6).group("g").ttl(minute)])?;
    store.publish("failures", "a.b", message(7).delay(minute))?;
    jobs.lease()?.ack()?;
    jobs.lease()?.nack("later")?;
    jobs.lease()?.reject("never")?;
    jobs.lease()?.detach()?;
    parked.lease()?.reject("never")?;
    parked.replay_dead(Select::all().limit(round % 2))?;
    parked.enqueue(body(round, 3000)).and_then(|sent| parked.cancel(sent.id)).map(drop)
}

/// A killed store with only a log, a killed one with a checkpoint and an archive, and a closed one.
fn samples() -> walq::Result<[Files; 3]> {
    let disk = SimDisk::new(0);
    let store = options(&disk, &ManualClock::new()).open(PATH)?;
    work(&store, 0)?;
    let young = contents(&disk, PATH);
    for round in 1..6 {
        store.checkpoint()?;
        work(&store, round)?;
    }
    let old = contents(&disk, PATH);
    store.close()?;
    let mut samples = [young, old, contents(&disk, PATH)];
    for files in &mut samples {
        files.retain(|name, _| name != "reserve" && !name.ends_with(".spare"));
    }
    Ok(samples)
}

/// The first byte picks a store, and whether checksums are made good. Each further five are one
/// change: a file, a kind, an offset of two bytes, and a value.
///
/// # Panics
///
/// If the store does, or if it shows a changed body as sound.
pub fn run(input: &[u8]) {
    static SAMPLES: LazyLock<[Files; 3]> =
        LazyLock::new(|| samples().expect("a sound store works"));
    let Some((&mode, changes)) = input.split_first() else { return };
    let mut files = Vec::from_iter(SAMPLES[usize::from(mode >> 1) % SAMPLES.len()].clone());
    for &[file, kind, low, high, value] in changes.as_chunks().0 {
        let Some(index) = usize::from(file).checked_rem(files.len()) else { break };
        let bytes = &mut files[index].1;
        let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len().max(1);
        match kind {
            0 => drop(files.remove(index)),
            1 => bytes.truncate(at),
            2..32 => bytes.iter_mut().skip(at).take(kind.into()).for_each(|byte| *byte = value),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= value),
        }
    }
    let (resealed, disk, clock) = (mode & 1 == 1, SimDisk::new(0), ManualClock::new());
    // As on a real disk, a file that claims to be huge meets a limit rather than the allocator.
    disk.set_capacity(16 << 20);
    for (name, mut bytes) in files {
        if resealed {
            walq::fuzzing::reseal(&name, &mut bytes);
        }
        disk.write(format!("{PATH}/{name}"), &bytes).expect("the name is a file's");
    }

    // Errors are right answers here; each call only has to return.
    let options = options(&disk, &clock);
    let _ = options.verify(PATH);
    let _ = options.transitions(PATH).map(|all| all.map_while(Result::ok).count());
    let _ = options.repair(PATH, "/repaired");
    for path in [PATH, "/repaired"] {
        let _ = options.open(path).and_then(|store| drain(&store, &clock, resealed));
    }
}

fn drain(store: &Store, clock: &ManualClock, resealed: bool) -> walq::Result<()> {
    let check = |bytes: &[u8]| assert!(resealed || number_of(bytes).is_some(), "a body changed");
    store.checkpoint()?;
    for queue in store.queues() {
        for message in queue.list(Select::all().any_state()) {
            message.map(|message| (!message.damaged).then(|| check(&message.body)))?;
        }
        queue.replay_dead(Select::all())?;
        for (index, lease) in queue.try_lease_batch(100)?.into_iter().enumerate() {
            check(lease.body());
            if index % 4 == 0 { lease.nack("again") } else { lease.ack() }?;
        }
        queue.enqueue(body(0, 8))?;
    }
    clock.advance(Duration::from_secs(600));
    store.close()
}
