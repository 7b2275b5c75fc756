//! Stopping cleanly on Ctrl-C and SIGTERM.

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use anyhow::Result;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

/// The first signal asks a command to stop, the second insists, and the third ends the process.
#[derive(Clone)]
pub struct Stop(Arc<[OnceLock<()>; 2]>);

impl Stop {
    pub fn install() -> Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let stop = Self(Arc::default());
        let stages = Arc::clone(&stop.0);
        thread::Builder::new().spawn(move || {
            for signal in &mut signals {
                if !stages.iter().any(|stage| stage.set(()).is_ok()) {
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
