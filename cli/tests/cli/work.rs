//! `work`.

use rustix::process::Signal;
use serde_json::json;

use crate::fixture::{Fixture, Process, both_ways, column, eventually};

/// A script that says that it has started, and waits for the file `go` or the end of the test.
const GATED: &str = "echo >> started; while [ ! -e go ] && [ -e started ]; do sleep 0.02; done";

fn start_gated(walq: &Fixture, flags: &str, commands: usize) -> Process {
    let worker = walq.start(&format!("work jobs {flags} -- {GATED}"));
    eventually("the commands started", || walq.file("started").len() == commands);
    worker
}

#[test]
fn the_exit_status_settles_the_message() {
    both_ways(|walq| {
        walq.ok("declare jobs --max-attempts 2 --backoff 10ms");
        walq.feed("enqueue jobs --lines", "0\n65\n3\n").ok();
        walq.ok("work jobs --until-empty -- s=$(cat); seq 9999 >&2; echo \"why $s\" >&2; exit $s");
        let dead = walq.json("dead list jobs");
        assert_eq!(column(&dead, "reason"), json!(["rejected", "max_attempts"]));
        assert_eq!(column(&dead, "attempt"), json!([1, 2]));
        let error = dead[1]["error"].as_str().unwrap();
        assert!(error.starts_with("exit status 3: ") && error.ends_with("9999\nwhy 3"), "{error}");
        assert_eq!(walq.counts("jobs"), [0, 0, 0, 0, 2]);
    });
}

#[test]
fn the_command_gets_the_message_as_data_and_can_use_the_store() {
    both_ways(|walq| {
        let id = walq.feed("enqueue jobs --key $(touch${IFS}x)", "y".repeat(1 << 20)).ok();
        let script = format!(
            "cd /; '{}' enqueue next \"$WALQ_ID $WALQ_QUEUE $WALQ_ATTEMPT $WALQ_KEY $(wc -c)\"",
            env!("CARGO_BIN_EXE_walq")
        );
        walq.ok(&format!("work jobs -s store --until-empty -- {script}"));
        let expected = format!("{id} jobs 1 $(touch${{IFS}}x) 1048576");
        assert_eq!(walq.json("list next")[0]["body"], expected);
    });
}

#[test]
fn a_command_need_not_read_its_body() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs", "y".repeat(1 << 20)).ok();
    walq.ok("work jobs --until-empty -- true");
    assert_eq!(walq.counts("jobs"), [0; 5]);
}

#[test]
fn leases_are_renewed_while_the_command_runs() {
    both_ways(|walq| {
        walq.ok("declare jobs --lease 2s --max-attempts 1");
        walq.ok("enqueue jobs x");
        walq.ok("work jobs --until-empty -- sleep 3");
        assert_eq!(walq.counts("jobs"), [0; 5]);
    });
}

#[test]
fn a_command_that_overruns_is_ended_with_all_it_started() {
    let walq = Fixture::new();
    walq.ok("declare jobs --max-attempts 1");
    walq.ok("enqueue jobs x");
    // The output ends only when the process in the background has gone too.
    walq.ok("work jobs --until-empty --timeout 200ms -- trap '' TERM; sleep 9999 & wait");
    assert_eq!(walq.json("dead list jobs")[0]["error"], "timed out after 200ms");
}

#[test]
fn a_missing_program_stops_the_worker_and_costs_no_attempt() {
    let walq = Fixture::new();
    walq.ok("enqueue jobs x");
    Process::start(walq.command("work jobs").args(["--", "./missing"]))
        .finish()
        .fails(1, "./missing");
    assert_eq!(column(&walq.json("list jobs --state ready"), "attempt"), json!([0]));
}

#[test]
fn a_key_that_no_environment_can_hold_does_not_block_the_queue() {
    let walq = Fixture::new();
    walq.feed("import", json!({"queue": "jobs", "body": "x", "key": "a\0b"}).to_string()).ok();
    walq.ok("work jobs --until-empty -- true");
    assert!(walq.ok("dead list jobs").contains("NUL"));
}

#[test]
fn one_signal_lets_the_running_commands_finish_and_starts_no_more() {
    both_ways(|walq| {
        walq.feed("enqueue jobs --lines", "1\n2\n3\n").ok();
        let mut worker = start_gated(walq, "-j 2", 2);
        assert_eq!(walq.counts("jobs"), [1, 0, 0, 2, 0]);
        worker.signal(Signal::TERM);
        worker.await_note();
        walq.touch("go");
        worker.finish().ok();
        assert_eq!(walq.counts("jobs"), [1, 0, 0, 0, 0]);
    });
}

#[test]
fn a_second_signal_kills_the_commands_and_releases_their_messages() {
    both_ways(|walq| {
        walq.ok("enqueue jobs x");
        let mut worker = start_gated(walq, "-j 1", 1);
        worker.signal(Signal::INT);
        worker.await_note();
        worker.signal(Signal::INT);
        worker.finish().ok();
        assert_eq!(column(&walq.json("list jobs --state ready"), "attempt"), json!([0]));
    });
}

#[test]
fn a_killed_worker_fails_its_attempt_at_once() {
    both_ways(|walq| {
        walq.ok("declare jobs --lease 1h --backoff 1h");
        walq.ok("enqueue jobs x");
        drop(start_gated(walq, "-j 1", 1));
        eventually("the attempt failed", || walq.counts("jobs") == [0, 1, 0, 0, 0]);
        assert!(walq.json("list jobs")[0]["error"].as_str().unwrap().contains("process"));
    });
}

#[test]
fn a_running_command_keeps_its_lease_when_the_holder_is_killed() {
    let walq = Fixture::new();
    let mut holder = walq.start("enqueue jobs --lines");
    holder.send("x\n");
    holder.line();
    let worker = start_gated(&walq, "-j 2 --until-empty", 1);
    drop(holder);
    walq.touch("go");
    assert_eq!(worker.finish().stderr, "");
    assert_eq!((walq.counts("jobs"), walq.file("started").len()), ([0; 5], 1));
}

#[test]
fn workers_side_by_side_run_each_message_once() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", (0..60).map(|n| format!("{n}\n")).collect::<String>()).ok();
    let workers = [0; 3].map(|_| walq.start("work jobs -j 2 --until-empty -- echo $(cat) >> done"));
    workers.into_iter().for_each(|worker| drop(worker.finish().ok()));
    let mut done: Vec<u32> = walq.file("done").lines().map(|line| line.parse().unwrap()).collect();
    done.sort_unstable();
    assert_eq!(done, Vec::from_iter(0..60));
}

#[test]
fn a_hangup_lets_the_running_commands_finish() {
    // A child does not inherit a handler, so this undoes any `nohup` around the tests.
    let hung_up = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGHUP, hung_up).unwrap();
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", "1\n2\n").ok();
    let mut worker = start_gated(&walq, "-j 1", 1);
    worker.signal(Signal::HUP);
    worker.await_note();
    worker.signal(Signal::HUP);
    walq.touch("go");
    worker.finish().ok();
    assert_eq!(walq.counts("jobs"), [1, 0, 0, 0, 0]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_worker_under_nohup_outlives_a_hangup() {
    use std::process::{Command, Stdio};
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", "1\n2\n").ok();
    let mut nohup = Command::new("nohup");
    nohup
        .arg(env!("CARGO_BIN_EXE_walq"))
        .args("work jobs -s store --until-empty -- sh -c".split(' '));
    let worker = Process::start(nohup.arg(GATED).current_dir(&walq.dir).stdout(Stdio::piped()));
    eventually("the command started", || walq.file("started").len() == 1);
    worker.signal(Signal::HUP);
    walq.touch("go");
    worker.finish().ok();
    assert_eq!(walq.counts("jobs"), [0; 5]);
}

#[test]
fn a_worker_goes_on_while_nobody_reads_its_standard_error() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", "1\n2\n").ok();
    let worker = walq.start("work jobs --until-empty -- seq 99999 >&2 & exit 65");
    eventually("both were rejected", || walq.counts("jobs") == [0, 0, 0, 0, 2]);
    assert_eq!(worker.finish().stderr.matches("is rejected").count(), 2);
}
