//! What walq's benchmarks share: bodies that can be checked, timed workloads, the bare disk's
//! limit and child processes to kill. `README.md` beside this crate gives the method.

pub mod bare;
pub mod body;
pub mod child;
pub mod measurement;
pub mod scratch;
pub mod store;
pub mod workload;
