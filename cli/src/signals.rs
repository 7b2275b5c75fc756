//! Stopping cleanly on Ctrl-C, SIGTERM and SIGHUP.

use std::{
    fs,
    sync::{Arc, OnceLock},
    thread,
};

use anyhow::Result;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

/// The first signal asks a command to stop, the second insists, and the third ends the process.
#[derive(Clone)]
pub struct Stop(Arc<[OnceLock<()>; 2]>);

impl Stop {
    pub fn install() -> Result<Self> {
        Self::listen(ignores_hangup() == Some(false))
    }

    /// For a command whose children a hangup would orphan: in doubt, it takes one as a stop.
    pub fn install_for_parent() -> Result<Self> {
        Self::listen(ignores_hangup() != Some(true))
    }

    fn listen(to_hangup: bool) -> Result<Self> {
        let mut signals =
            Signals::new([SIGINT, SIGTERM].into_iter().chain(to_hangup.then_some(SIGHUP)))?;
        let stop = Self(Arc::default());
        let stages = Arc::clone(&stop.0);
        thread::Builder::new().spawn(move || {
            for signal in &mut signals {
                if signal == SIGHUP {
                    // It never insists, as a closing terminal and its shell may each send one.
                    let _ = stages[0].set(());
                } else if !stages.iter().any(|stage| stage.set(()).is_ok()) {
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
            }
        })?;
        Ok(stop)
    }

    pub fn requested(&self) -> bool {
        self.0[0].get().is_some()
    }

    pub fn insisted(&self) -> bool {
        self.0[1].get().is_some()
    }

    pub fn wait(&self) {
        self.0[0].wait();
    }
}

/// Whether the process ignores SIGHUP, as under `nohup`. Only Linux tells safe code.
fn ignores_hangup() -> Option<bool> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u128::from_str_radix(mask.trim(), 16).ok()? & (1 << (SIGHUP - 1)) != 0)
}
