//! Who may log in, and from where.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use std::{fmt, fs};

use subtle::ConstantTimeEq;

use crate::Error;

const GUEST: &str = "guest";

/// The users of a server. Each may do everything.
///
/// `guest` always exists and logs in only from a loopback address. Its password is `guest` unless
/// another is given here.
#[derive(Clone)]
pub struct Users {
    passwords: HashMap<String, String>,
}

impl Users {
    /// Only `guest`.
    pub fn new() -> Self {
        Self { passwords: HashMap::new() }.user(GUEST, GUEST)
    }

    /// Adds a user, or changes a password.
    #[must_use]
    pub fn user(mut self, name: impl Into<String>, password: impl Into<String>) -> Self {
        self.passwords.insert(name.into(), password.into());
        self
    }

    /// Reads a file of `name:password` lines. Blank lines and those starting with `#` are skipped.
    ///
    /// # Errors
    /// If the file cannot be read, or a line lacks its name or password.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = fs::read_to_string(path).map_err(Error::io(format!("read {path:?}")))?;
        let mut users = Self::new();
        for (number, line) in (1..).zip(file.trim_start_matches('\u{feff}').lines()) {
            match line.split_once(':') {
                _ if line.trim().is_empty() || line.starts_with('#') => {}
                Some((name, password)) if !name.is_empty() && !password.is_empty() => {
                    users = users.user(name, password);
                }
                _ => Err(Error::invalid(format!("{path:?}, line {number}: not name:password")))?,
            }
        }
        Ok(users)
    }

    pub(crate) fn admit(&self, name: &str, password: &[u8], from: IpAddr) -> bool {
        let known = self.passwords.get(name);
        known.is_some_and(|known| known.as_bytes().ct_eq(password).into())
            && (name != GUEST || from.to_canonical().is_loopback())
    }
}

impl Default for Users {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.passwords.keys()).finish()
    }
}
