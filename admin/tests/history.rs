//! The history, across reclaimed logs, absences and its own loss.

#![cfg(feature = "history")]
#![allow(clippy::unwrap_used)]

use std::{fs, sync::mpsc, thread, time::Duration};

use tempfile::TempDir;
use walq::{ManualClock, Message, Options, Store};
use walq_admin::{Admin, Client, Error, Opener, Request, Story};

const DAY: Duration = Duration::from_secs(24 * 3600);

struct App {
    dir: TempDir,
    clock: ManualClock,
    store: Store,
}

impl App {
    fn new() -> (Self, Admin) {
        let (dir, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
        let options = Options::new().clock(clock.clone()).segment_bytes(4096);
        let app = Self { store: options.open(dir.path()).unwrap(), dir, clock };
        let admin = app.serve();
        admin.keep_history(DAY).unwrap();
        (app, admin)
    }

    fn serve(&self) -> Admin {
        walq_admin::serve(&self.store).unwrap()
    }

    fn process(&self, key: &str) {
        let jobs = self.store.queue("jobs").unwrap();
        jobs.enqueue(Message::new([0; 1000]).key(key)).unwrap();
        jobs.lease().unwrap().ack().unwrap();
    }

    fn reclaim(&self) {
        let end = self.store.end_position();
        (0..20).for_each(|n| self.process(&format!("{end}-{n}")));
        // A history that is being kept holds on to the log until it has read it.
        if self.dir.path().join("admin.sock").exists() {
            self.story("").unwrap();
        }
        self.store.checkpoint().unwrap();
        assert!(self.store.first_position() > end);
    }

    fn story(&self, key: &str) -> Result<Story, Error> {
        Client::new(Opener::new(self.dir.path())).call(Request::History(None, Some(key.into())))
    }

    fn kinds(&self, key: &str) -> Vec<String> {
        self.story(key).unwrap().events.into_iter().map(|event| event.kind).collect()
    }
}

#[test]
fn history_outlives_the_log_and_lasts_for_its_retention() {
    let (app, _admin) = App::new();
    app.process("order-4");
    app.process("order-42");
    assert_eq!(app.kinds("order-4"), ["enqueued", "leased", "acked"]);
    app.reclaim();
    assert_eq!(app.story("order-42").unwrap().gaps, []);
    app.clock.advance(DAY - Duration::from_secs(1));
    assert_eq!(app.kinds("order-42"), ["enqueued", "leased", "acked"]);
    app.clock.advance(Duration::from_secs(2));
    assert_eq!(app.kinds("order-42"), [""; 0]);
}

#[test]
fn history_misses_nothing_when_a_checkpoint_comes_before_it_has_read() {
    let (app, _admin) = App::new();
    (0..20).for_each(|n| app.process(&n.to_string()));
    app.store.checkpoint().unwrap();
    assert_eq!(app.kinds("0"), ["enqueued", "leased", "acked"]);
}

#[test]
fn history_of_a_message_that_is_still_there_does_not_expire() {
    let (app, _admin) = App::new();
    let jobs = app.store.queue("jobs").unwrap();
    jobs.enqueue(Message::new("x").key("slow")).unwrap();
    app.clock.advance(DAY * 3);
    assert_eq!(app.kinds("slow"), ["enqueued"]);
    app.store.delete_queue("jobs").unwrap();
    app.clock.advance(DAY * 2);
    assert_eq!(app.kinds("slow"), [""; 0]);
}

#[test]
fn history_answers_though_looking_over_a_backlog_takes_longer_than_its_retention() {
    let (answer, answered) = mpsc::channel();
    thread::spawn(move || {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let admin = walq_admin::serve(&store).unwrap();
        admin.keep_history(Duration::from_millis(1)).unwrap();
        let sent = store.queue("jobs").unwrap().enqueue_batch(["x"; 3000]).unwrap();
        let request = Request::History(Some(sent[0].id.get()), None);
        let story: Story = Client::new(Opener::new(dir.path())).call(request).unwrap();
        answer.send(story.events.len())
    });
    assert_eq!(answered.recv_timeout(Duration::from_secs(60)), Ok(1));
}

#[test]
fn history_catches_up_on_what_it_missed_and_repeats_nothing() {
    let (app, admin) = App::new();
    app.process("seen");
    drop(admin);
    app.process("missed");
    let _admin = app.serve();
    assert_eq!([app.kinds("seen"), app.kinds("missed")], [["enqueued", "leased", "acked"]; 2]);
    assert_eq!(app.story("missed").unwrap().gaps, []);
}

#[test]
fn history_records_a_gap_when_it_cannot_catch_up() {
    let (app, admin) = App::new();
    app.process("seen");
    drop(admin);
    let left = app.clock.now();
    app.clock.advance(Duration::from_secs(60));
    app.process("missed");
    app.reclaim();
    let _admin = app.serve();
    let story = app.story("missed").unwrap();
    assert_eq!(story.events, []);
    let gaps: Vec<_> = story.gaps.iter().map(|gap| (gap.from, gap.to)).collect();
    assert_eq!(gaps, [(Some(left.into()), app.clock.now().into())]);
}

#[test]
fn a_ruined_history_leaves_the_queue_alone_and_can_start_afresh() {
    let (app, admin) = App::new();
    drop(admin);
    let folder = app.dir.path().join("history");
    fs::remove_file(folder.join("db")).unwrap();
    fs::create_dir(folder.join("db")).unwrap();
    let admin = app.serve();
    app.process("order-42");
    let error = app.story("order-42").unwrap_err();
    assert!(error.to_string().contains("the queues are not affected"), "{error}");
    fs::remove_dir_all(folder).unwrap();
    admin.keep_history(DAY).unwrap();
    assert_eq!(app.kinds("order-42"), ["enqueued", "leased", "acked"]);
}
