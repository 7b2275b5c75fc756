//! Whole-system tests of walq, and the reference model.

pub mod body;
pub mod load;
pub mod model;
pub mod simulation;
pub mod tamper;

use std::any::Any;

fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
}

/// Keeps the README's example compiling.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
