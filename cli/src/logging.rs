//! Shows the libraries' warnings, for the commands that run unattended.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub fn to_stderr() {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let ours = Targets::new().with_target("walq", LevelFilter::WARN);
    tracing_subscriber::registry().with(lines).with(ours).init();
}
