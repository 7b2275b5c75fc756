//! What stands in for the history when its feature is off.

use std::time::Duration;

use walq::Store;

use crate::{Error, Result, Story};

const ABSENT: &str = "the process that holds the store was built without the feature `history` \
                      (of walq-admin in an application, of walq-cli for this command)";

pub(crate) struct History;

impl History {
    pub fn resume(_: &Store) -> Self {
        Self
    }

    pub fn keep(&self, _: Duration) -> Result<()> {
        Err(Error::refused(ABSENT))
    }

    pub fn story(&self, _: Option<u64>, _: Option<&str>) -> Result<Story> {
        Err(Error::refused(ABSENT))
    }
}
