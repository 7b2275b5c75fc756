//! A message's AMQP properties: how they are stored, and what is added on the way out.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use amq_protocol::protocol::basic::{gen_properties, parse_properties};
use amq_protocol::protocol::{AMQPSoftError as Soft, BasicProperties};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use walq::{Death, Lease, Message, Reason};

use crate::output::{encode, short};
use crate::refusal::{Result, refuse};
use crate::topology::ttl_of;

/// Starts the properties of a message published over AMQP; its content header's own bytes
/// follow. Other programs may keep what they like in [`Message::properties`], and no text starts
/// like this.
const MARK: &[u8] = b"\xffAMQP";
pub(crate) const PERSISTENT: u8 = 2;

/// The AMQP properties that a message was published with, given [`Lease::properties`].
/// `None` if it did not arrive over AMQP.
pub fn published_properties(stored: &[u8]) -> Option<BasicProperties> {
    parse_properties(stored.strip_prefix(MARK)?).ok().map(|(_, properties)| properties)
}

/// The bytes of the content header that `message` was made from.
pub(crate) fn as_published(message: &Message) -> &[u8] {
    &message.properties[MARK.len()..]
}

/// A message, as yet without its body, for a content header that `user` sent.
pub(crate) fn message(parsed: &BasicProperties, encoded: &[u8], user: &str) -> Result<Message> {
    if let Some(claimed) = parsed.user_id().as_ref().filter(|id| id.as_str() != user) {
        refuse!(
            Soft::PRECONDITIONFAILED,
            "user_id property set to '{claimed}' but authenticated user was '{user}'"
        );
    }
    if parsed.headers().as_ref().is_some_and(|h| h.contains_key("CC") || h.contains_key("BCC")) {
        refuse!(Soft::PRECONDITIONFAILED, "walq does not route by the CC and BCC headers");
    }
    let mut message = Message::default();
    if let Some(expiration) = parsed.expiration() {
        let Ok(millis) = expiration.as_str().parse() else {
            refuse!(Soft::PRECONDITIONFAILED, "invalid expiration '{expiration}' for message");
        };
        message.ttl = Some(ttl_of(Duration::from_millis(millis)));
    }
    message.priority = parsed.priority().unwrap_or(0);
    message.properties = [MARK, encoded].concat();
    Ok(message)
}

/// The encoded properties for a delivery, with `x-delivery-count` if the queue reports it.
pub(crate) fn for_delivery(lease: &Lease, count_deliveries: bool) -> Result<Cow<'_, [u8]>> {
    let earlier = if count_deliveries { lease.attempt() - 1 } else { 0 };
    if let Some(published) = lease.properties().strip_prefix(MARK)
        && earlier == 0
        && lease.deaths().is_empty()
    {
        return Ok(published.into());
    }
    let mut properties = of(lease);
    if earlier > 0 {
        let count = AMQPValue::LongLongInt(earlier.into());
        properties = with_header(properties, "x-delivery-count", count);
    }
    Ok(encode(Vec::new(), gen_properties(&properties))?.into())
}

/// The properties of any leased message, wherever it came from, with its history of deaths.
pub(crate) fn of(lease: &Lease) -> BasicProperties {
    let properties = published_properties(lease.properties()).unwrap_or_else(|| native(lease));
    let Some(last) = lease.deaths().first() else { return properties };
    let first = lease.deaths().iter().find(|death| death.first).unwrap_or(last);

    let mut headers = properties.headers().clone().unwrap_or_default();
    let history = lease.deaths().iter().map(|death| entry(death, properties.expiration()));
    headers.insert("x-death".into(), AMQPValue::FieldArray(history.collect::<Vec<_>>().into()));
    for (which, death) in [("first", first), ("last", last)] {
        let summary =
            [("queue", &*death.queue), ("reason", reason(death)), ("exchange", &death.exchange)];
        for (field, value) in summary {
            headers.insert(format!("x-{which}-death-{field}").into(), text(value));
        }
    }
    without("expiration", &properties).with_headers(headers)
}

/// What AMQP can say of a message that the library or the command line enqueued.
fn native(lease: &Lease) -> BasicProperties {
    let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
    if let Some(key) = lease.key() {
        properties = properties.with_message_id(short(key));
    }
    if lease.priority() > 0 {
        properties = properties.with_priority(lease.priority());
    }
    let mut headers = FieldTable::default();
    for (name, value) in lease.headers() {
        headers.insert(short(name), text(value));
    }
    if headers.inner().is_empty() { properties } else { properties.with_headers(headers) }
}

fn entry(death: &Death, expiration: &Option<ShortString>) -> AMQPValue {
    let seconds = death.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let keys = vec![text(&death.routing_key)];
    let mut entry = table([
        ("count", AMQPValue::LongLongInt(death.count as i64)),
        ("reason", text(reason(death))),
        ("queue", text(&death.queue)),
        ("time", AMQPValue::Timestamp(seconds)),
        ("exchange", text(&death.exchange)),
        ("routing-keys", AMQPValue::FieldArray(keys.into())),
    ]);
    if let Some(ttl) = death.ttl {
        let millis = expiration.as_ref().map_or(ttl.as_millis().to_string(), ToString::to_string);
        entry.insert("original-expiration".into(), text(millis));
    }
    AMQPValue::FieldTable(entry)
}

fn reason(death: &Death) -> &'static str {
    match death.reason {
        Reason::MaxAttempts => "delivery_limit",
        Reason::TtlExpired => "expired",
        Reason::Overflow => "maxlen",
        Reason::Rejected | Reason::Undecodable | Reason::Corrupt => "rejected",
    }
}

/// The codec can set a property but not clear one, so all the others are copied.
pub(crate) fn without(name: &str, from: &BasicProperties) -> BasicProperties {
    let mut to = BasicProperties::default();
    macro_rules! copy {
        ($($get:ident $set:ident),+) => {$(
            if let Some(value) = from.$get().as_ref().filter(|_| name != stringify!($get)) {
                to = to.$set(value.to_owned());
            }
        )+};
    }
    copy!(
        content_type with_content_type, content_encoding with_content_encoding,
        headers with_headers, delivery_mode with_delivery_mode, priority with_priority,
        correlation_id with_correlation_id, reply_to with_reply_to, expiration with_expiration,
        message_id with_message_id, timestamp with_timestamp, kind with_type,
        user_id with_user_id, app_id with_app_id, cluster_id with_cluster_id
    );
    to
}

pub(crate) fn with_header(
    properties: BasicProperties,
    name: &str,
    value: AMQPValue,
) -> BasicProperties {
    let mut headers = properties.headers().clone().unwrap_or_default();
    headers.insert(name.into(), value);
    properties.with_headers(headers)
}

/// A message's routing key. One that was enqueued directly looks as if it came through the
/// default exchange.
pub(crate) fn routing_key(lease: &Lease) -> &str {
    let direct = lease.exchange().is_empty() && lease.routing_key().is_empty();
    if direct { lease.queue() } else { lease.routing_key() }
}

pub(crate) fn text(bytes: impl AsRef<[u8]>) -> AMQPValue {
    AMQPValue::LongString(bytes.as_ref().into())
}

pub(crate) fn table<'a>(fields: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let fields = fields.into_iter().map(|(name, value)| (name.into(), value));
    fields.collect::<std::collections::BTreeMap<_, _>>().into()
}
