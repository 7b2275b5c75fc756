//! Drawing random steps.

use std::{rc::Rc, time::Duration, time::UNIX_EPOCH};

use fastrand::Rng;
use walq::sim::{Fault, Op};
use walq::{
    Backoff, Chore, ExchangeKind, Message, Outcome, Overflow, QueueConfig, Reason, Select, State,
};

use super::step::{QUEUES, Setup, Step, Style};
use crate::body::body;
use crate::model::{Bulk, Call, Choice, Name, Part, Serial, Ticket};

const EXCHANGES: [Name; 2] = ["x", "y"];

impl Setup {
    /// The steps with which every run starts.
    pub(super) fn prelude(&self) -> Vec<Step> {
        let mut dice = Dice { setup: self, rng: Rng::with_seed(self.seed) };
        let mut calls = Vec::new();
        calls.extend(QUEUES[..self.queues].iter().map(|name| Call::Declare(name, dice.config())));
        if self.routing {
            calls.extend(EXCHANGES.map(|x| Call::DeclareExchange(x, dice.pick(ExchangeKind::ALL))));
            calls.extend((0..4).map(|_| dice.binding(true)));
        }
        calls.into_iter().map(|call| Step::Call(call, Style::Blocking)).collect()
    }

    /// The step of this `kind`, with details that follow from `seed`.
    pub(super) fn step(&self, kind: u8, seed: u64) -> Step {
        Dice { setup: self, rng: Rng::with_seed(seed) }.step(kind)
    }
}

struct Dice<'a> {
    setup: &'a Setup,
    rng: Rng,
}

impl Dice<'_> {
    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).expect("there is a choice")
    }

    fn one_in<T>(&mut self, odds: u8, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.rng.u8(..odds) == 0).then(|| make(self))
    }

    fn several<T>(&mut self, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.pick([1, 1, 1, 2, 3, 5])).map(|_| make(self)).collect()
    }

    fn queue(&mut self) -> Name {
        QUEUES[self.rng.usize(..self.setup.queues)]
    }

    /// Few values, so that deadlines often meet.
    fn time(&mut self) -> Duration {
        Duration::from_millis(self.pick([0, 1, 999, 1000, 1000, 2000, 5000, 30_000, 3_600_000]))
    }

    fn ticket(&mut self) -> Ticket {
        Ticket(self.rng.u64(..64))
    }

    fn step(&mut self, kind: u8) -> Step {
        let call = match kind {
            0..48 => Call::Commit(self.several(Self::part)),
            48..50 => {
                let (attempts, age) = (self.pick([0, 0, 2]), self.time());
                Call::Import { queue: self.queue(), message: self.message(), attempts, age }
            }
            50..86 => {
                let (max, detached) = (self.pick([1, 1, 2, 5]), self.rng.u8(..5) == 0);
                Call::Lease { queue: self.queue(), max, detached }
            }
            86..126 => Call::Settle(self.several(Self::ticket), self.outcome()),
            126..129 => Call::Extend(self.ticket(), self.time()),
            129..131 => Call::Detach(self.ticket()),
            131..134 => Call::Drop(self.ticket()),
            134..136 => Call::Cancel(self.queue(), Serial(self.rng.u64(..64))),
            136..146 => self.bulk(),
            146..152 => self.topology(),
            _ => return self.event(kind),
        };
        let (blocking, polled) = (Style::Blocking, Style::Async);
        Step::Call(call, self.pick([blocking, blocking, polled, polled, Style::Submitted]))
    }

    fn event(&mut self, kind: u8) -> Step {
        match kind {
            ..154 => Step::Abandon(self.rng.usize(..8)),
            154..176 => Step::Chore(self.pick(Chore::ALL)),
            176..186 => Step::Chore(Chore::Reclaim),
            186..188 => Step::Sync,
            188..196 => Step::Checkpoint,
            196..208 => Step::Advance(self.time()),
            208 if self.setup.clock_steps_back => Step::StepClock(-self.pick([1, 86_400, 1 << 31])),
            208 => Step::StepClock(self.pick([1, 60, 365 * 86_400])),
            209..213 if self.setup.tight => {
                Step::Squeeze(self.pick([None, Some(0), Some(0), Some(3000), Some(20_000)]))
            }
            209..237 => {
                let (op, skip, fault) = self.fault();
                Step::Inject(op, skip, fault)
            }
            237..247 => Step::PowerCut,
            247..251 => Step::Kill,
            251..253 => Step::Reopen,
            253 => Step::Compare,
            254 => Step::Audit,
            255 => Step::Rot(self.rng.u64(..)),
        }
    }

    fn fault(&mut self) -> (Option<Op>, u64, Fault) {
        use {Fault::*, Op::*};
        let fault = self.pick([PowerCut, PowerCut, PowerCut, Kill, Kill, Error, HalfWrite]);
        // Aiming at one kind reaches the rare operations, which are the delicate ones.
        let op = self.pick([Open, Rename, Remove, SyncDir, Read, Write, Resize, Sync, Sync]);
        if self.rng.bool() {
            (Some(op), self.rng.u64(..3), fault)
        } else {
            (None, self.rng.u64(..40), fault)
        }
    }

    fn part(&mut self) -> Part {
        match self.rng.u8(..12) {
            0 => Part::Settle(self.ticket(), self.outcome()),
            1..4 if self.setup.routing => {
                let key = self.pick(["a", "b", "k", "k.l", ""]);
                Part::Publish(self.pick(["x", "x", "y", "y", ""]), key, self.message())
            }
            _ => Part::Enqueue(self.queue(), self.message()),
        }
    }

    fn message(&mut self) -> Rc<Message> {
        let largest = self.pick([40, 200, self.setup.largest_body, self.setup.largest_body]);
        let length = self.rng.usize(..largest);
        let mut message = Message::new(body(self.rng.u64(..), length));
        if self.rng.u8(..40) == 0 {
            message.body.clear();
        }
        if self.setup.options && self.rng.bool() {
            message.key = self.one_in(3, |dice| format!("key {}", dice.rng.u8(..6)));
            if message.key.is_some() {
                message.body = body(self.rng.u64(..8) / 7, 20);
            }
            message.group = self.one_in(2, |dice| dice.pick(["g", "g", "h"]).to_owned());
            message.priority = self.pick([0, 0, 0, 1, 255]);
            message.delay = self.one_in(4, Self::time);
            message.ttl = self.one_in(4, Self::time);
            let start = walq::ManualClock::new().now();
            message.due_at = self.one_in(12, |dice| dice.pick([UNIX_EPOCH, start]) + dice.time());
            message.headers.extend(self.one_in(4, |dice| ("h".into(), vec![dice.rng.u8(..); 5])));
            message.properties.extend(self.one_in(8, |dice| dice.rng.u8(..)));
        }
        Rc::new(message)
    }

    fn outcome(&mut self) -> Outcome {
        let error = format!("error {}.", self.rng.u8(..3));
        match self.rng.u8(..16) {
            0..8 => Outcome::Ack,
            8..11 => Outcome::Nack(error),
            11..13 => Outcome::Reject(error),
            13 => Outcome::Undecodable(error),
            14 => Outcome::Release,
            _ => Outcome::ReleaseAfter(self.time()),
        }
    }

    fn bulk(&mut self) -> Call {
        let (mut choice, target) = (Choice::default(), self.queue());
        match self.rng.u8(..12) {
            0 => choice.serials = Some(self.several(|dice| Serial(dice.rng.u64(..64)))),
            1 => choice.select = Select::keys(["key 0", "key 1", "key 2"]),
            2 => choice.select.reason = Some(self.pick(Reason::ALL)),
            // A full store does not keep error texts.
            3 if !self.setup.tight => choice.select.error_contains = Some("error 1.".into()),
            4 => choice.select.since = Some(self.time()),
            5 => choice.select.older_than = Some(self.time()),
            6 => choice.select.state = Some(self.pick(State::ALL)),
            7 | 8 => choice.select.limit = Some(self.rng.u64(..4)),
            _ => {}
        }
        let (replay, purge_dead) = (Bulk::Replay, Bulk::PurgeDead);
        let bulk =
            self.pick([replay, replay, purge_dead, purge_dead, Bulk::Purge, Bulk::MoveTo(target)]);
        if bulk == Bulk::MoveTo(target) {
            // A move is atomic only for each message.
            choice.select.limit = Some(1);
        }
        Call::Bulk(self.queue(), bulk, choice)
    }

    fn topology(&mut self) -> Call {
        match self.rng.u8(..if self.setup.routing { 24 } else { 16 }) {
            0 => Call::DeleteQueue(self.queue()),
            1..5 => Call::Pause(self.queue(), self.rng.u8(..4) == 0),
            5..16 => Call::Declare(self.queue(), self.config()),
            16 => Call::DeleteExchange(self.pick(EXCHANGES)),
            17..19 => Call::DeclareExchange(self.pick(EXCHANGES), self.pick(ExchangeKind::ALL)),
            kind => self.binding(kind > 20),
        }
    }

    fn binding(&mut self, bound: bool) -> Call {
        let key = self.pick(["k", "k", "a", "#", "k.*", "#.l"]);
        Call::Bind { exchange: self.pick(EXCHANGES), queue: self.queue(), key, bound }
    }

    fn config(&mut self) -> Rc<QueueConfig> {
        let mut config = QueueConfig::new().max_attempts(self.pick([1, 2, 3, 5, u32::MAX]));
        config.lease_time = self.time().max(Duration::from_millis(1));
        config.backoff = match self.rng.u8(..4) {
            0 => Backoff::steps(self.several(Self::time)),
            1 => Backoff::exponential(self.time(), self.time()).jitter(0),
            _ => Backoff::none(),
        };
        // After a step back, a plain message does not expire before those ahead of it.
        config.ttl = self.one_in(4, Self::time).filter(|_| !self.setup.clock_steps_back);
        config.dedup_window = self.time();
        config.max_priority = self.pick([1, 255, 255]);
        config.dead_letter_holds_group = self.rng.u8(..4) == 0;
        config.max_dead_letters = self.one_in(4, |dice| dice.rng.u64(..4));
        if self.setup.bounds {
            config.max_length = self.one_in(2, |dice| dice.rng.u64(..10));
            config.max_bytes = self.one_in(3, |dice| dice.rng.u64(..1500));
            config.overflow = self.pick(Overflow::ALL);
            // Whether a letter arrives before or after a delay ends at the same moment is open.
            config.limit_ready_only = self.rng.bool() && !self.setup.routing;
        }
        if self.setup.routing && self.rng.bool() {
            config.dead_letter_exchange = Some(self.pick(["x", "y", ""]).into());
            config.dead_letter_routing_key = self.one_in(2, |d| d.pick(["a", "b", "k"]).into());
        }
        Rc::new(config)
    }
}
