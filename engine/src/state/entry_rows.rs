//! Entries as the packed rows of a checkpoint.

use super::backlog::Before;
use super::entry::{Entry, Hold, Note, Phase};
use super::rows::Rows;
use crate::time::Time;
use crate::{Position, Reason};

#[derive(Default)]
pub(super) struct EntryRows {
    rows: Rows<15>,
    before: Before,
}

const NOTES: [Note; 8] = {
    use Note::*;
    [None, Text(0), Expired, Dropped, Panicked, Crashed, Omitted, Damaged]
};

/// Phases by their code, up to those that carry a reason.
const PHASES: [Phase; 5] = [
    Phase::Ready,
    Phase::Delayed,
    Phase::Held,
    Phase::Leased(Hold::Owned),
    Phase::Leased(Hold::Detached),
];

impl EntryRows {
    pub fn pack(&mut self, entry: &Entry, out: &mut Vec<u8>) {
        let code = |phase| PHASES.iter().position(|known| *known == phase).unwrap_or(0) as u64;
        let phase = match entry.phase {
            Phase::Dead(reason) => 8 + reason as u64,
            Phase::Outbound(reason) => 16 + reason as u64,
            // To whoever recovers from this checkpoint, it is a lease that a crash left.
            Phase::Leased(Hold::Ended(_)) => code(Phase::Leased(Hold::Owned)),
            phase => code(phase),
        };
        let (note, note_len, note_at) = match entry.note {
            Note::Text(len) => (Note::Text(0), len, entry.note_at.0),
            note => (note, 0, 0),
        };
        let note = NOTES.iter().position(|known| *known == note).unwrap_or(0) as u64;
        let [id, at, envelope, body, enqueued] = self.before.columns(entry.slot());
        let row = [
            id,
            at,
            envelope,
            body,
            enqueued,
            entry.at.0,
            // All that a checkpoint holds is durable, so nothing that waits builds on anything.
            if entry.is_waiting() { 0 } else { entry.stamp },
            phase << 4 | note << 1 | u64::from(entry.delivered),
            entry.attempts.into(),
            note_at,
            note_len.into(),
            entry.since.0.wrapping_sub(enqueued),
            entry.ttl_ms,
            entry.priority.into(),
            entry.group,
        ];
        self.rows.pack(row, out);
    }

    pub fn unpack(&mut self, bytes: &mut &[u8]) -> Option<Entry> {
        let [
            slot @ ..,
            at,
            stamp,
            flags,
            attempts,
            note_at,
            note_len,
            since,
            ttl_ms,
            priority,
            group,
        ] = self.rows.unpack(bytes)?;
        let plain = Entry::from(self.before.slot(slot));
        let reason = || Reason::ALL.get((flags >> 4) as usize % 8).copied();
        Some(Entry {
            at: Time(at),
            stamp: 0,
            phase: match flags >> 4 {
                8..16 => Phase::Dead(reason()?),
                16..24 => Phase::Outbound(reason()?),
                code => *PHASES.get(usize::try_from(code).ok()?)?,
            },
            note: match NOTES[(flags >> 1) as usize % 8] {
                Note::Text(_) => Note::Text(note_len.try_into().ok()?),
                note => note,
            },
            delivered: flags & 1 == 1,
            attempts: attempts.try_into().ok()?,
            note_at: Position(note_at),
            since: Time(plain.enqueued.0.wrapping_add(since)),
            ttl_ms,
            priority: priority.try_into().ok()?,
            group,
            ..plain
        })
        .map(|entry| if entry.is_waiting() { entry } else { Entry { stamp, ..entry } })
    }
}
