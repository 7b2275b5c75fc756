//! Format 1 stands still: its worked example stays true, and stores that it wrote still open.
#![allow(clippy::unwrap_used)]

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use walq::sim::SimDisk;
use walq::{
    Backoff, Durability, Error, ExchangeKind, ManualClock, Message, MessageInfo, Options, Outcome,
    Overflow, QueueConfig, Select, Store,
};

const HOUR: Duration = Duration::from_secs(3600);

fn options(disk: &SimDisk, clock: &ManualClock) -> Options {
    Options::new().disk(disk.clone()).clock(clock.clone()).background(false)
}

fn files(disk: &SimDisk) -> Vec<(String, Vec<u8>)> {
    let mut names = disk.list("store").unwrap();
    names.sort();
    let read =
        |(name, _): (String, u64)| (name.clone(), disk.read(format!("store/{name}")).unwrap());
    names.into_iter().map(read).collect()
}

/// The bytes of the example: on each line, the pairs of hex digits before the comment.
fn documented_example() -> Vec<u8> {
    let example = include_str!("../../wal-format.md").rsplit("```text").next().unwrap();
    let pairs = example.lines().flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    pairs.filter(|pair| *pair != "```").map(|pair| u8::from_str_radix(pair, 16).unwrap()).collect()
}

#[test]
fn the_worked_example_is_what_the_engine_writes() {
    let disk = SimDisk::new(1);
    let store = options(&disk, &ManualClock::new()).open("store").unwrap();
    let jobs = store.queue("jobs").unwrap();
    jobs.enqueue("hi").unwrap();
    let lease = jobs.lease().unwrap();
    let serial =
        u64::from_str_radix(lease.token().to_string().rsplit('-').next().unwrap(), 16).unwrap();
    lease.ack().unwrap();

    // The salt and the lease's serial are random, so those of the example take their place.
    let mut written = disk.read("store/00000001.log").unwrap();
    let (salt, example_salt) = (written[20..28].to_vec(), 0x8877_6655_4433_2211_u64.to_le_bytes());
    let swaps: [(&[u8], &[u8]); 3] = [
        (&salt, &example_salt),
        (&salt[..4], &example_salt[..4]),
        (&serial.to_le_bytes(), &[0x5e; 8]),
    ];
    for (random, fixed) in swaps {
        while let Some(at) = written.windows(random.len()).position(|window| window == random) {
            written[at..at + fixed.len()].copy_from_slice(fixed);
        }
    }
    walq::fuzzing::reseal("00000001.log", &mut written);
    let end = store.end_position().get() as u32 as usize;
    assert_eq!(written[..end], documented_example(), "written: {:02x?}", &written[..end]);
    assert!(written[end..].iter().all(|byte| *byte == 0));
}

/// Writes every kind of record, and leaves a message in every state.
fn use_everything(store: &Store, clock: &ManualClock, prefix: &str) {
    let name = |name: &str| format!("{prefix}{name}");
    let config =
        QueueConfig::new().max_attempts(2).lease_time(HOUR).backoff(Backoff::steps([HOUR]));
    let jobs = store.declare(&name("jobs"), config.clone().ttl(HOUR * 99).metadata("m")).unwrap();
    let bounded = config.clone().max_length(2).max_bytes(99).overflow(Overflow::DropOldest);
    let bounded = store.declare(&name("bounded"), bounded.max_dead_letters(1)).unwrap();
    let routed = config.dead_letter_exchange(name("events")).dead_letter_routing_key("a.dead");
    let routed = store.declare(&name("routed"), routed).unwrap();
    let [audit, tap, _] = ["audit", "tap", "gone"].map(|queue| store.queue(&name(queue)).unwrap());
    store.delete_queue(&name("gone")).unwrap();
    store.declare_exchange(&name("gone"), ExchangeKind::Fanout).unwrap();
    store.delete_exchange(&name("gone")).unwrap();
    store.declare_exchange_with(&name("events"), ExchangeKind::Topic, b"x".into()).unwrap();

    routed.enqueue("unroutable").unwrap();
    routed.lease().unwrap().reject("kept in the box").unwrap();
    for (queue, key) in [("audit", "a.#"), ("tap", "*.paid"), ("jobs", "unbound")] {
        store.bind(&name("events"), &name(queue), key).unwrap();
    }
    store.unbind(&name("events"), &name("jobs"), "unbound").unwrap();
    store.publish(&name("events"), "a.paid", Message::new("to two queues").key("p")).unwrap();
    routed.enqueue(Message::new("forwarded").ttl(HOUR)).unwrap();
    routed.lease().unwrap().reject("sent on").unwrap();
    tap.move_to(&audit, Select::all()).unwrap();
    bounded.enqueue_batch(["dropped", "overflowed", "third", "fourth"]).unwrap();
    bounded.pause().unwrap();

    let next = |body: &str| {
        jobs.enqueue(Message::new(body).key(body).priority(9)).unwrap();
        jobs.lease().unwrap()
    };
    next("acked").ack().unwrap();
    next("nacked").nack("try later").unwrap();
    next("released").release_after(HOUR * 2).unwrap();
    drop(next("dropped"));
    next("undecodable").settle(Outcome::Undecodable("not JSON".into())).unwrap();
    next("purged").reject("no").unwrap();
    jobs.purge_dead(Select::keys(["purged"])).unwrap();
    next("detached").detach().unwrap();
    next("replayed").reject("at first").unwrap();
    jobs.replay_dead(Select::keys(["replayed"])).unwrap();
    clock.set_wall(clock.now() + Duration::from_secs(1));
    jobs.cancel(jobs.enqueue("cancelled").unwrap().id).unwrap();
    jobs.enqueue(Message::new("expired").ttl(Duration::from_secs(1))).unwrap();
    clock.advance(Duration::from_secs(1));
    jobs.enqueue_batch([
        Message::new("first").group("g").header("h", [0, 255]).properties("p"),
        Message::new("held").group("g"),
        Message::new("delayed").delay(HOUR * 3),
        Message::new([0, 159, 146, 150]),
        Message::new(""),
    ])
    .unwrap();
    let letters =
        jobs.dead_letters(Select::keys(["undecodable"])).map(|letter| letter.unwrap().message);
    let mut letters: Vec<_> = letters.collect();
    letters[0].queue = name("audit");
    store.import(letters).unwrap();
}

/// The two golden stores, as a kill leaves them: a log alone, and one with a checkpoint, a catalog
/// and an archive before its log.
fn write_store(checkpointed: bool) -> SimDisk {
    let (disk, clock) = (SimDisk::new(1), ManualClock::new());
    let options = options(&disk, &clock).segment_bytes(4096).durability(Durability::ProcessCrash);
    let store = options.open("store").unwrap();
    if checkpointed {
        use_everything(&store, &clock, "old-");
        let busy = store.queue("busy").unwrap();
        for _ in 0..8 {
            busy.enqueue_batch([vec![7; 1], vec![7; 3000]]).unwrap();
            let [plain, large]: [_; 2] = busy.try_lease_batch(2).unwrap().try_into().unwrap();
            large.ack().and_then(|()| plain.reject("archived")).unwrap();
            store.find_queue("old-tap").unwrap().enqueue("archived").unwrap();
        }
        (0..2).for_each(|_| store.checkpoint().unwrap());
        assert!(store.stats().compactions > 0);
    }
    use_everything(&store, &clock, "");
    store.sync().unwrap();
    disk.kill();
    disk
}

fn describe(message: &MessageInfo) -> String {
    let ms = |time: std::time::SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_millis();
    let MessageInfo { id, state, attempts, delivered, key, group, priority, ttl, error, .. } =
        message;
    let MessageInfo { headers, properties, exchange, routing_key, damaged, .. } = message;
    let deaths = message.deaths.iter().map(|death| {
        let route = format!("{}/{}", death.exchange, death.routing_key);
        (
            &death.queue,
            death.reason.as_str(),
            death.count,
            ms(death.time),
            route,
            death.ttl,
            death.first,
        )
    });
    format!(
        "  {id} {state} \"{}\" attempts={attempts} delivered={delivered} key={key:?} group={group:?} \
         priority={priority} ttl={ttl:?} headers={headers:?} properties={properties:?} \
         route={exchange}/{routing_key} deaths={:?} times={:?} error={error:?} reason={:?} damaged={damaged}",
        message.body.escape_ascii(),
        Vec::from_iter(deaths),
        [
            Some(message.enqueued_at),
            Some(message.waiting_since),
            message.due_at,
            message.lease_deadline,
            message.died_at
        ]
        .map(|time| time.map_or(0, ms)),
        message.reason.map(|reason| reason.as_str()),
    )
}

/// All that a user can see of a store, a minute after it was written.
fn contents(disk: &SimDisk) -> String {
    let clock = ManualClock::new();
    clock.advance(Duration::from_secs(60));
    assert_eq!(options(disk, &clock).verify("store").unwrap().damage, []);
    let (store, mut text) =
        (options(disk, &clock).create(false).open("store").unwrap(), String::new());
    for queue in store.queues() {
        let (stats, c) = (queue.stats(), queue.config().unwrap());
        let totals = stats.totals;
        let counts = [
            totals.enqueued,
            totals.leased,
            totals.acked,
            totals.nacked,
            totals.released,
            totals.replayed,
        ];
        let retries =
            (c.lease_time, c.max_attempts, c.backoff, c.ttl, c.max_priority, c.dedup_window);
        let bounds = (
            c.max_dead_letters,
            c.max_length,
            c.max_bytes,
            c.overflow.as_str(),
            c.limit_ready_only,
        );
        let rest = (
            c.dead_letter_holds_group,
            c.dead_letter_exchange,
            c.dead_letter_routing_key,
            c.metadata,
        );
        writeln!(
            text,
            "{} paused={} dropped={} totals={counts:?}",
            queue.name(),
            stats.paused,
            stats.dead_dropped
        )
        .unwrap();
        writeln!(text, "  settings {retries:?} {bounds:?} {rest:?}").unwrap();
        let letters =
            queue.dead_letters(Select::all()).map(|letter| letter.map(|letter| letter.message));
        for message in queue.list(Select::all()).chain(letters) {
            writeln!(text, "{}", describe(&message.unwrap())).unwrap();
        }
        if queue.name().ends_with("jobs") {
            let again = queue.enqueue(Message::new("acked").key("acked")).unwrap();
            writeln!(text, "  key acked: id={} duplicate={}", again.id, again.duplicate).unwrap();
        }
    }
    for exchange in store.exchanges() {
        let bindings =
            Vec::from_iter(exchange.bindings.iter().map(|binding| (&binding.key, &binding.queue)));
        writeln!(
            text,
            "exchange {} {} {:?} {bindings:?}",
            exchange.name, exchange.kind, exchange.metadata
        )
        .unwrap();
    }
    text + &format!("next id {}\n", store.queue("new").unwrap().enqueue("").unwrap().id)
}

const GOLDEN: [(&str, bool); 2] = [("log-only", false), ("checkpointed", true)];

fn golden_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/format-1").join(name)
}

fn golden(name: &str) -> (SimDisk, String) {
    let disk = SimDisk::new(2);
    walq::disk::Disk::open_dir(&disk, Path::new("store"), true).unwrap();
    for file in std::fs::read_dir(golden_path(name)).unwrap().map(Result::unwrap) {
        disk.write(Path::new("store").join(file.file_name()), &std::fs::read(file.path()).unwrap())
            .unwrap();
    }
    (disk, std::fs::read_to_string(golden_path(name).with_extension("txt")).unwrap())
}

#[test]
fn stores_of_format_1_open_whole() {
    for (name, checkpointed) in GOLDEN {
        let (disk, expected) = golden(name);
        assert_eq!(contents(&disk), expected, "{name}");
        assert_eq!(contents(&write_store(checkpointed)), expected, "{name}, written anew");
    }
}

#[test]
fn the_golden_log_holds_every_kind_of_transition() {
    let transitions =
        options(&golden("log-only").0, &ManualClock::new()).transitions("store").unwrap();
    let kinds: std::collections::BTreeSet<_> =
        transitions.map(|step| step.unwrap().kind.as_str()).collect();
    let all = "acked cancelled declared deleted died dropped enqueued extended forwarded leased moved \
               nacked paused purged released replayed";
    assert_eq!(Vec::from_iter(kinds).join(" "), all);
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    let originals = files(&golden("checkpointed").0);
    for (name, mut bytes) in originals.into_iter().filter(|(name, _)| name != "catalog") {
        let disk = golden("checkpointed").0;
        bytes[8] = 2;
        walq::fuzzing::reseal(&name, &mut bytes);
        disk.write(format!("store/{name}"), &bytes).unwrap();
        let before = files(&disk);
        let refused = options(&disk, &ManualClock::new()).open("store").unwrap_err();
        assert!(matches!(refused, Error::NewerFormat { version: 2, .. }), "{name}: {refused}");
        assert!(files(&disk) == before, "{name}");
    }
}

#[test]
#[ignore = "writes the golden stores, which must never change once their format is released"]
fn write_golden_stores() {
    for (name, checkpointed) in GOLDEN {
        let (disk, path) = (write_store(checkpointed), golden_path(name));
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::create_dir(&path))
            .unwrap();
        for (file, bytes) in files(&disk)
            .into_iter()
            .filter(|(file, _)| file != "reserve" && !file.ends_with(".spare"))
        {
            std::fs::write(path.join(file), bytes).unwrap();
        }
        std::fs::write(path.with_extension("txt"), contents(&disk)).unwrap();
    }
}
