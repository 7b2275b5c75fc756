//! Runs the `walq` binary as a user would.

#![allow(clippy::unwrap_used)]

mod acting;
mod basics;
mod damage;
mod fixture;
mod history;
mod live;
mod looking;
mod terminal;
mod transfer;
mod work;
