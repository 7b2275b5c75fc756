//! Running a part of a test in a process of its own, which can be killed.

use std::{
    env,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use super::Test;

const STORE: &str = "WALQ_TEST_CHILD_STORE";
const PREFIX: &str = "child: ";

/// In a process started by [`spawn_child`], the directory that it was given.
pub fn child_store() -> Option<PathBuf> {
    env::var_os(STORE).map(PathBuf::from)
}

/// Runs the current test again in a new process, where [`child_store`] gives `dir`. The iterator
/// gives what that process [`says`](say).
pub fn spawn_child(dir: &Path) -> Test<(Child, impl Iterator<Item = String> + use<>)> {
    let test = thread::current().name().ok_or("a test's thread has its name")?.to_owned();
    let mut command = Command::new(env::current_exe()?);
    command.args([&test, "--exact", "--nocapture"]).env(STORE, dir).current_dir(dir);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
    let said = lines.map_while(Result::ok).filter_map(|line| {
        // The test harness may have begun the line.
        Some(line.split_once(PREFIX)?.1.to_owned())
    });
    Ok((child, said))
}

/// One write, so a kill never leaves half a line.
pub fn say(line: impl std::fmt::Display) {
    let line = format!("{PREFIX}{line}\n");
    print!("{line}");
}
