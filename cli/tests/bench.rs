//! `walq bench`, as a user runs it.

use std::{fs, process::Command};

fn bench(args: &[&str], cwd: &tempfile::TempDir) -> std::io::Result<std::process::Output> {
    let mut walq = Command::new(env!("CARGO_BIN_EXE_walq"));
    walq.args(["bench", "--time", "10ms"]).args(args).env_remove("WALQ_STORE");
    walq.current_dir(cwd).output()
}

#[test]
fn bench_runs_beside_a_store_in_use_and_leaves_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let store = walq::Store::open(dir.path().join("walq-data")).unwrap();

    let output = bench(&["--json"], &dir).unwrap();

    assert!(output.status.success(), "{output:?}");
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let lines: Vec<serde_json::Value> = lines.collect::<Result<_, _>>().unwrap();
    let workloads: Vec<_> = lines.iter().map(|line| &line["workload"]).collect();
    assert_eq!(workloads, ["single", "concurrent", "batch"]);
    assert!(lines.iter().all(|line| line["lifecycles_per_second"].is_u64()));
    assert!(store.queues().is_empty());
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn bench_names_a_directory_that_is_missing() {
    let dir = tempfile::tempdir().unwrap();
    let output = bench(&["nowhere"], &dir).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("nowhere"));
}
