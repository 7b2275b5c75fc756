//! A scratch store, and commands run on it.

use std::{
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;
use walq::Store;
use walq_admin::Admin;

pub struct Fixture {
    pub dir: TempDir,
    pub store: PathBuf,
}

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a test on a store that nobody holds, and again on one that an application serves.
pub fn both_ways(test: impl Fn(&Fixture)) {
    test(&Fixture::new());
    let served = Fixture::new();
    let _application = served.hold();
    test(&served);
}

/// Waits for another process to get somewhere.
pub fn eventually(what: &str, mut reached: impl FnMut() -> bool) {
    let start = Instant::now();
    while !reached() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened that {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn column(records: &[Value], field: &str) -> Value {
    records.iter().map(|record| record[field].clone()).collect()
}

impl Fixture {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { store: dir.path().join("store"), dir }
    }

    pub fn hold(&self) -> (Admin, Store) {
        let store = Store::open(&self.store).unwrap();
        (walq_admin::serve(&store).unwrap(), store)
    }

    /// `line` is split at spaces, except that all after `-- ` is a script for `sh`.
    pub fn command(&self, line: &str) -> Command {
        let (words, script) = line.split_once(" -- ").map_or((line, None), |(a, b)| (a, Some(b)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_walq"));
        command
            .args(words.split(' '))
            .args(script.iter().flat_map(|text| ["--", "sh", "-c", text]));
        command.current_dir(self.dir.path()).env("WALQ_STORE", &self.store);
        // A loaded machine must not make a holder look as if it served no socket.
        command.env("WALQ_LOCK_TIMEOUT", "60s").env_remove("CLICOLOR_FORCE");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    pub fn feed(&self, line: &str, input: impl Into<Vec<u8>>) -> Run {
        let mut process = self.start(line);
        let (mut stdin, input) = (process.child.stdin.take().unwrap(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        process.finish()
    }

    pub fn run(&self, line: &str) -> Run {
        self.start(line).finish()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).ok()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Vec<Value> {
        self.run(&format!("{line} --json")).json()
    }

    /// Ready, delayed, held, leased and dead.
    #[track_caller]
    pub fn counts(&self, queue: &str) -> [u64; 5] {
        let stats = &self.json(&format!("stats {queue}"))[0];
        ["ready", "delayed", "held", "leased", "dead"].map(|state| stats[state].as_u64().unwrap())
    }

    /// Enqueues a message, which must be the only ready one, and rejects it. Gives its id.
    pub fn bury(&self, queue: &str, key: &str, error: &str) -> String {
        let id = self.ok(&format!("enqueue {queue} body-of-{key} --key {key}"));
        self.feed(&format!("reject --error {error}"), self.ok(&format!("lease {queue}"))).ok();
        id
    }

    pub fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.path().join(name)).unwrap_or_default()
    }

    pub fn touch(&self, name: &str) {
        std::fs::write(self.dir.path().join(name), "").unwrap();
    }
}

impl Run {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn fails(self, status: i32, complaint: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(complaint), "{self:?}");
        self
    }
}

/// A command that is still running. It is killed if the test ends first.
pub struct Process {
    pub child: Child,
    pub stdout: Option<BufReader<std::process::ChildStdout>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.stdout.as_mut().unwrap().read_line(&mut line).unwrap(), 0, "it ended");
        line.trim_end().to_owned()
    }

    /// Waits until it says something on standard error.
    pub fn await_note(&mut self) {
        self.child.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its input and waits for its end.
    pub fn finish(mut self) -> Run {
        fn text(pipe: Option<impl Read>) -> String {
            pipe.map_or(String::new(), |pipe| std::io::read_to_string(pipe).unwrap())
        }
        drop(self.child.stdin.take());
        let stderr = self.child.stderr.take();
        let stderr = thread::spawn(|| text(stderr));
        let stdout = text(self.stdout.take());
        Run { status: self.child.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
