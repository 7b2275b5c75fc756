//! The values of flags.

use std::{fmt::Display, str::FromStr, time::Duration};

use clap::builder::{PossibleValuesParser, TypedValueParser};

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error} (try 250ms, 30s or 2h)"))
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    let long_enough = Some(duration(text)?).filter(|time| time.as_millis() > 0);
    long_enough.ok_or_else(|| "it must be at least 1ms".to_owned())
}

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.parse::<bytesize::ByteSize>().map(|size| size.0);
    size.map_err(|_| "it is not a size like 4096, 500KB or 64MiB".to_owned())
}

pub fn number<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

pub fn header(text: &str) -> Result<(String, Vec<u8>), String> {
    let (name, value) = text.split_once('=').ok_or("a header is NAME=VALUE")?;
    Ok((name.to_owned(), value.into()))
}

/// A limit that can be lifted.
#[derive(Clone, Copy)]
pub struct Limit<T>(pub Option<T>);

/// Takes what `value` takes, or `none`.
pub fn limit<T>(
    value: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<Limit<T>, String> + Clone {
    move |text| match text {
        "none" | "unlimited" => Ok(Limit(None)),
        _ => value(text).map(Some).map(Limit),
    }
}

/// Takes the name of one of `all`, which the help and the completions then list.
pub fn one_of<T>(
    all: &[T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> + use<T>
where
    T: FromStr<Err: Display> + Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(|text| number::<T>(&text))
}
