//! The Prometheus text format, version 0.0.4.

use std::{fmt::Display, time::Duration};

use walq::Store;

use crate::{QueueStats, Stats, StoreStats};

/// The store's metrics in Prometheus's text format, for your own `/metrics` endpoint.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// let store = walq::Store::open(dir.path())?;
/// store.queue("jobs")?.enqueue("hello")?;
/// assert!(walq_admin::metrics(&store).contains(r#"walq_messages{queue="jobs",state="ready"} 1"#));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn metrics(store: &Store) -> String {
    Stats::of(store, &store.queues()).prometheus()
}

impl Stats {
    /// These numbers in Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let mut page = Page::default();
        page.queues(&self.queues);
        page.store(&self.store);
        page.text
    }
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn queues(&mut self, queues: &[QueueStats]) {
        self.family("messages", "gauge", "Messages in each state.");
        for q in queues {
            let states = ["ready", "delayed", "held", "leased", "dead"];
            for (state, n) in states.iter().zip([q.ready, q.delayed, q.held, q.leased, q.dead]) {
                self.sample("", &[("queue", &q.queue), ("state", state)], n);
            }
        }
        self.family("settled_total", "counter", "Leases that ended with each outcome.");
        for q in queues {
            let counts = [q.acked_total, q.nacked_total, q.released_total];
            for (outcome, n) in ["acked", "nacked", "released"].iter().zip(counts) {
                self.sample("", &[("queue", &q.queue), ("outcome", outcome)], n);
            }
        }
        self.family("deaths_total", "counter", "Messages that died for each reason.");
        for q in queues {
            for (reason, n) in &q.died_total {
                self.sample("", &[("queue", &q.queue), ("reason", reason)], n);
            }
        }
        self.family("oldest_ready_age_seconds", "gauge", "Wait of the oldest ready message.");
        self.each(queues, |q| q.oldest_ready_age_ms.unwrap_or(0) as f64 / 1e3);
        self.family("queue_bytes", "gauge", "Bytes of the bodies in the queue.");
        self.each(queues, |q| q.bytes);
        self.family("queue_paused", "gauge", "1 if the queue is paused.");
        self.each(queues, |q| u8::from(q.paused));
        self.family("consumers", "gauge", "Named consumers of the queue.");
        self.each(queues, |q| q.consumers.len());
        self.family("enqueued_total", "counter", "Messages enqueued.");
        self.each(queues, |q| q.enqueued_total);
        self.family("leased_total", "counter", "Leases handed out.");
        self.each(queues, |q| q.leased_total);
        self.family("replayed_total", "counter", "Dead letters replayed.");
        self.each(queues, |q| q.replayed_total);
        self.family("dead_dropped_total", "counter", "Dead letters dropped by the box's cap.");
        self.each(queues, |q| q.dead_dropped);
    }

    fn store(&mut self, store: &StoreStats) {
        let gauges = [
            ("disk_bytes", "Size of the store's files.", Some(store.disk_bytes)),
            ("disk_budget_bytes", "The store's disk budget.", store.max_disk_bytes),
            ("live_bytes", "Bytes of the messages still held.", Some(store.live_bytes)),
            ("store_full", "1 if there is no room for new messages.", Some(store.full.into())),
            ("store_failed", "1 after a failed write or sync.", Some(store.failed.into())),
        ];
        let counters = [
            ("written_bytes_total", "Bytes written.", Some(store.bytes_written)),
            ("checkpoints_total", "Checkpoints written.", Some(store.checkpoints)),
            ("compactions_total", "Compactions run.", Some(store.compactions)),
        ];
        for (kind, families) in [("gauge", &gauges[..]), ("counter", &counters)] {
            for &(name, help, value) in families {
                if let Some(value) = value {
                    self.family(name, kind, help);
                    self.sample("", &[], value);
                }
            }
        }
        self.family("sync_duration_seconds", "histogram", "Time taken by syncs of the log.");
        for (bound, n) in store.sync_latency.iter().filter(|(bound, _)| *bound < Duration::MAX) {
            self.sample("_bucket", &[("le", &bound.as_secs_f64().to_string())], n);
        }
        self.sample("_bucket", &[("le", "+Inf")], store.syncs);
        self.sample("_sum", &[], store.sync_time.as_secs_f64());
        self.sample("_count", &[], store.syncs);
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.text += &format!("# HELP walq_{name} {help}\n# TYPE walq_{name} {kind}\n");
    }

    fn each<T: Display>(&mut self, queues: &[QueueStats], value: impl Fn(&QueueStats) -> T) {
        for queue in queues {
            self.sample("", &[("queue", &queue.queue)], value(queue));
        }
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels = labels.iter().map(|(name, value)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        });
        let labels = labels.collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        self.text += &format!("walq_{}{suffix}{labels} {value}\n", self.family);
    }
}
