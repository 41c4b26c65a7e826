//! Typed reads of environment variables, with errors that name them.

use crate::config::{Lookup, Settings, Variable};
use crate::error::{Error, Result};
use std::str::FromStr;

/// An environment. A blank variable counts as unset.
pub struct Variables<'a>(Lookup<'a>);

impl<'a> Variables<'a> {
    pub fn new(var: Lookup<'a>) -> Self {
        Self(var)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The name under which one of our own variables is set, and its value.
    pub fn setting(&self, variable: &Variable) -> Option<(&'static str, String)> {
        variable.find(self.0)
    }

    pub fn settings(&self) -> Result<Settings> {
        Settings::read(self.0)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.has(name))
    }

    pub fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.has(name))
    }

    /// The value of `name`, which must be set because `reason` is.
    pub fn require(&self, name: &str, reason: &str) -> Result<String> {
        self.get(name).ok_or_else(|| missing(name, reason))
    }

    /// The value of `name` as an integer.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.get(name) else { return Ok(None) };
        let unreadable =
            |_| Error::argument(format!("{name} must be a whole number, not {text:?}"));
        text.parse().map(Some).map_err(unreadable)
    }

    /// A rank and a rank count, of which at least one is set.
    pub fn place(&self, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
        let rank = self.number(rank_name)?.ok_or_else(|| missing(rank_name, size_name))?;
        let size = self.number(size_name)?.ok_or_else(|| missing(size_name, rank_name))?;
        if size == 0 || i32::try_from(size).is_err() {
            let most = i32::MAX;
            return Err(Error::argument(format!(
                "{size_name} must be from 1 to {most}, not {size}"
            )));
        }
        if rank >= size {
            return Err(Error::argument(format!(
                "{rank_name} is {rank}, but {size_name} is {size}: ranks count from 0"
            )));
        }
        Ok((rank, size))
    }
}

fn missing(name: &str, reason: &str) -> Error {
    Error::argument(format!("{reason} is set, but {name} is not"))
}
