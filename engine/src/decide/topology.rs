//! Declaring and deleting queues, exchanges and bindings.

use std::sync::Arc;

use super::{Change, Halt};
use crate::ids::{QueueId, QueueRef};
use crate::state::record::{Event, RECORD_BYTES, Record};
use crate::{Error, ExchangeKind, QueueConfig, codec};

impl Change<'_> {
    /// Records a setting. One that `adds` to the store is refused when the store is full.
    fn record_setting(&mut self, record: Record, adds: bool) -> Result<(), Halt> {
        let mut bytes = Vec::new();
        codec::encode(&record, &mut bytes);
        match adds {
            true => self.require_growth(bytes.len(), 2 * bytes.len() as u64 + 256)?,
            false => self.require(bytes.len())?,
        }
        self.record(&record, None);
        Ok(())
    }

    /// Creates a queue, or gives it `config` if there is one.
    pub fn declare(&mut self, name: &str, config: Option<&QueueConfig>) -> Result<QueueRef, Halt> {
        let new = || QueueRef { id: QueueId(self.state.next_queue), name: name.into() };
        let queue = self.state.find(name).unwrap_or_else(|_| new());
        let current = self.state.queue(queue.id).map(|queue| &*queue.config);
        if current.is_none() || config.is_some_and(|config| Some(config) != current) {
            let (name, config) =
                (queue.name.clone(), Arc::new(config.cloned().unwrap_or_default()));
            self.record_setting(
                Record::Declare { queue: queue.id, name, config },
                current.is_none(),
            )?;
            self.touch(queue.id);
            self.aftermath.owed = usize::MAX / 2;
        }
        Ok(queue)
    }

    /// Gives the number of messages that went with the queue.
    pub fn delete(&mut self, name: &str) -> Result<u64, Halt> {
        let queue = self.state.find(name)?;
        let messages = self.queue(&queue)?.len();
        self.record_setting(Record::Delete(queue.id), false)?;
        self.touch(queue.id);
        Ok(messages)
    }

    pub fn pause(&mut self, queue: &QueueRef, paused: bool) -> Result<(), Halt> {
        if self.queue(queue)?.paused != paused {
            self.require(RECORD_BYTES)?;
            self.event(queue.id, Event::Pause(paused), None);
        }
        Ok(())
    }

    pub fn declare_exchange(
        &mut self,
        name: &str,
        kind: ExchangeKind,
        metadata: Option<&[u8]>,
    ) -> Result<(), Halt> {
        match self.state.exchanges.get(name) {
            Some(known) if known.kind != kind => {
                let reason =
                    format!("exchange {name:?} is {}, not {kind}; delete it first", known.kind);
                Err(Error::invalid(reason).into())
            }
            Some(known) if metadata.is_none_or(|metadata| metadata == known.metadata) => Ok(()),
            _ => {
                let metadata = metadata.unwrap_or_default().into();
                self.record_setting(Record::Exchange { name: name.into(), kind, metadata }, true)
            }
        }
    }

    pub fn delete_exchange(&mut self, name: &str) -> Result<(), Halt> {
        self.state.exchange(name)?;
        self.record_setting(Record::DeleteExchange(name.into()), false)
    }

    pub fn bind(
        &mut self,
        exchange: &str,
        queue: &str,
        key: &str,
        bound: bool,
    ) -> Result<(), Halt> {
        let bindings = &self.state.exchange(exchange)?.bindings;
        let (queue, key) = (self.state.find(queue)?.id, key.to_owned());
        if bindings.contains(&(key.clone(), queue)) == bound {
            return Ok(());
        }
        self.record_setting(Record::Bind { exchange: exchange.into(), queue, key, bound }, bound)
    }
}
