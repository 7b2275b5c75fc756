//! Ways past the checksums, for the fuzzers and the codec's benchmark. None of this is stable.

use crate::ids::QueueId;
use crate::log::blob::Parts;
use crate::log::folder::Name;
use crate::log::frame::{FILE_HEADER, FRAME_HEADER, FileHeader, FrameHeader};
use crate::state::State;
use crate::state::image::Loader;
use crate::state::record::{Event, Record, Records};
use crate::{MessageId, Position, codec};

const START: Position = Position::new(1, (FILE_HEADER + FRAME_HEADER) as u32);

/// The body of a frame that declares a queue and enqueues `count` messages of 256 bytes.
pub fn sample_records(count: usize) -> Vec<u8> {
    let (queue, mut bytes, body) = (QueueId(1), Vec::new(), [7; 256]);
    codec::encode(
        &Record::Declare { queue, name: "jobs".into(), config: Default::default() },
        &mut bytes,
    );
    for id in (1..=count as u64).map(MessageId) {
        let parts = Parts::new(&[], &body);
        codec::encode(
            &Record::Queue(queue, Event::Enqueue { id, shape: parts.shape(), terms: None }),
            &mut bytes,
        );
        parts.append(&mut bytes, START);
    }
    bytes
}

/// Decodes the body of a frame and applies it to an empty state. Gives the records that it took.
pub fn decode_records(bytes: &[u8]) -> usize {
    let mut state = State::default();
    let records = Records::new(bytes, START).map_while(Result::ok);
    records.map_while(|logged| state.apply(&logged.record, logged.blob_at, logged.end).ok()).count()
}

/// Decodes the body of a checkpoint's frame as a whole checkpoint, and says whether it is one.
pub fn decode_checkpoint(bytes: &[u8]) -> bool {
    let mut loader = Loader::default();
    loader.read(bytes).and_then(|()| loader.finish()).is_ok()
}

/// Makes the checksums of a store's file good again, as far as its frames can be followed.
pub fn reseal(file_name: &str, bytes: &mut [u8]) {
    let header_len = if Name::parse(file_name) == Some(Name::Mark) {
        crate::log::mark::MARK_BYTES
    } else {
        FILE_HEADER
    };
    let Some((fields, crc)) = bytes.get_mut(..header_len).and_then(<[u8]>::split_last_chunk_mut)
    else {
        return;
    };
    *crc = crc32fast::hash(fields).to_le_bytes();
    let (file, mut offset) = (FileHeader::decode(bytes), header_len);
    while let Some(rest) = bytes.get_mut(offset..).filter(|rest| rest.starts_with(&file.tag())) {
        let header = FrameHeader::unchecked(rest);
        let Some(frame) = rest.get_mut(..FRAME_HEADER + header.body_len as usize) else { return };
        FrameHeader::write(frame, &file, offset as u32, header.stamp);
        offset += frame.len();
    }
}
