//! What follows from changes and from time: deadlines, bounds, and letters to forward.
//!
//! The call that causes such work does it, so that its result is there when it returns. The
//! deadlines' thread does the rest, in the same bounded steps.

use std::sync::Arc;

use super::fetch::Fetch;
use super::line::Lines;
use super::{Core, Receipt};
use crate::bell::{Mode, block_on, give_way};
use crate::decide::{Change, Letter, STEP};
use crate::ids::QueueId;
use crate::log::Goal;
use crate::state::entry::Entry;
use crate::time::Time;
use crate::{Error, Result};

/// Ends a change: takes one step in each queue that it touched, and calls the consumers for whom
/// there are messages now.
pub(super) fn tidy(change: &mut Change, lines: &mut Lines) {
    let touched = &mut change.session.touched;
    if touched.len() > 1 {
        touched.sort_unstable();
        touched.dedup();
    }
    for index in 0..touched.len() {
        let id = change.session.touched[index];
        change.state.schedule(id, false);
        // Without room, the queue stays due, and a later step makes the room.
        let _ = change.tick(id);
        let (aftermath, time) = (&mut change.aftermath, change.time);
        let Some(queue) = change.state.queue(id) else {
            lines.dismiss(id, &mut aftermath.wakers);
            continue;
        };
        let forwards = aftermath.made_outbound && !queue.index.outbound.is_empty();
        if forwards || (queue.scheduled <= time && queue.next_due(time).is_some()) {
            aftermath.behind.push(id);
            aftermath.unattended = true;
        }
        lines.call(id, queue.deliverable(), &mut aftermath.wakers);
    }
    change.session.touched.clear();
}

impl Core {
    /// Takes steps in the queues that a change left behind, for about as many messages as it
    /// handled itself. The change stands whatever happens here, so errors are left to later steps.
    pub(super) async fn pay(self: &Arc<Self>, mode: Mode, receipt: &mut Receipt) {
        let mut credit = receipt.owed.saturating_mul(4).max(1);
        while credit > 0
            && let Some(queue) = receipt.behind.pop()
            && let Ok((done, later)) = self.step(mode, queue).await
        {
            credit = credit.saturating_sub(done);
            receipt.behind.extend((done > 0).then_some(queue));
            receipt.join(later);
            if done >= STEP {
                mode.pause().await;
            }
        }
    }

    /// Meets some of a queue's deadlines and forwards some of its letters. Says how many.
    async fn step(self: &Arc<Self>, mode: Mode, id: QueueId) -> Result<(usize, Receipt)> {
        let step_bytes = self.log.space.step_bytes();
        let ((met, outbound), mut receipt) = self
            .change(mode, |change, _| {
                let met = change.tick(id)?;
                change.aftermath.owed += met;
                let queue = change.state.queue(id).filter(|queue| !queue.index.outbound.is_empty());
                let outbound = queue.map(|queue| {
                    let letters = queue.index.outbound.iter().filter_map(|(_, id)| queue.get(*id));
                    let entries = super::pages::bounded(letters.take(STEP), step_bytes);
                    let fetch = Fetch::bodies(self, &entries);
                    (queue.name.clone(), queue.config.clone(), entries, fetch)
                });
                Ok((met, outbound))
            })
            .await?;
        let Some((name, config, entries, mut fetch)) = outbound else { return Ok((met, receipt)) };
        self.log.reach(Goal::written(receipt.end), mode).await?;
        let loaded = self.load(mode, &mut fetch).await.map(|()| std::mem::take(&mut fetch.loads));
        drop(fetch);
        let forwarded = match loaded {
            Ok(stored) => {
                let letter = |(entry, stored)| Letter::new(&name, &config, entry, &stored);
                let letters: Vec<_> = entries.iter().zip(stored.iter()).map(letter).collect();
                self.forward(mode, id, &entries, &letters).await
            }
            Err(error) => Err(error),
        };
        receipt.join(match forwarded {
            // The box keeps the letters that cannot be read or that the store has no room to copy.
            Err(error @ (Error::Full | Error::Io { .. } | Error::TooLarge { .. })) => {
                tracing::warn!(queue = %name, %error, "dead letters could not be forwarded");
                self.forward(mode, id, &entries, &[]).await?
            }
            forwarded => forwarded?,
        });
        Ok((met + entries.len(), receipt))
    }

    async fn forward(
        self: &Arc<Self>,
        mode: Mode,
        queue: QueueId,
        entries: &[Entry],
        letters: &[Result<Option<Letter>, ()>],
    ) -> Result<Receipt> {
        let letter = |index: usize| match letters.get(index) {
            Some(Ok(letter)) => Ok(letter.as_ref()),
            Some(Err(())) => Err(()),
            None => Ok(None),
        };
        let forward = |change: &mut Change, _: &mut Lines| {
            let mut numbered = entries.iter().enumerate();
            numbered.try_for_each(|(index, entry)| change.forward(queue, entry, letter(index)))
        };
        self.change(mode, forward).await.map(|((), receipt)| receipt)
    }

    /// Takes one step in each queue that is due. Says whether any was.
    pub(super) fn meet_deadlines(self: &Arc<Self>) -> Result<bool> {
        block_on(async {
            let due = |change: &mut Change, _: &mut Lines| Ok(change.state.due_queues(change.time));
            let (queues, _) = self.change(Mode::Blocking, due).await?;
            for queue in &queues {
                if self.step(Mode::Blocking, *queue).await?.0 >= STEP {
                    give_way();
                }
            }
            Ok(!queues.is_empty())
        })
    }

    /// Meets every deadline that has passed.
    pub fn catch_up(self: &Arc<Self>) -> Result<()> {
        while self.meet_deadlines()? {}
        Ok(())
    }

    /// The next deadline. A change that brings an earlier one rings for the deadlines' thread.
    pub(super) fn set_alarm(&self) -> Time {
        let mut inner = self.look();
        inner.alarm = inner.state.next_deadline();
        inner.alarm
    }
}
