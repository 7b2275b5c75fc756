//! A worker on threads.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use super::{Failure, Job, Worker, crew::Crew, unless_lost};
use crate::Result;

impl Worker {
    /// Runs `handler` on threads until the worker is stopped. The handler may borrow from the
    /// caller.
    ///
    /// # Errors
    ///
    /// Whatever keeps it from leasing or settling, such as a closed or failed store or a deleted
    /// queue. A concurrency out of range is [`Invalid`](crate::Error::Invalid).
    pub fn run(self, handler: impl Fn(&Job) -> Result<(), Failure> + Sync) -> Result<()> {
        let crew = Crew::start(&self)?;
        thread::scope(|scope| {
            let member = || crew.leave(work(&crew, &handler));
            for _ in 1..self.concurrency {
                if let Err(error) = crew.thread().spawn_scoped(scope, member) {
                    crew.leave(Err(crew.no_thread(error)));
                    break;
                }
            }
            member();
        });
        crew.finish()
    }
}

fn work(crew: &Crew, handler: impl Fn(&Job) -> Result<(), Failure>) -> Result<()> {
    loop {
        let job = crew.begin(crew.consumer.lease()?);
        let result = catch_unwind(AssertUnwindSafe(|| handler(&job)));
        let answer = crew.end(&job, result).submit();
        if let Some(nack) = crew.nack_if_refused(&job, answer) {
            unless_lost(nack.submit())?;
        }
    }
}
