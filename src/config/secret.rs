//! Where the user's secret is.

use super::variables::{Lookup, SECRET, SECRET_FILE};
use crate::os::{fork, sync::Mutex};
use std::path::PathBuf;

/// How the `COLLRS_SECRET` starts that `collrs run` invents. It is not the user's, so ranks of
/// another launch need not have it.
pub const INVENTED_SECRET_PREFIX: &str = "collrs-run-";

pub(super) const PROGRAMS_SOURCE: &str = "ncclSetEncryption";

/// What `ncclSetEncryption` was given. A forked child keeps it.
static PROGRAMS_SECRET: Mutex<Option<Vec<u8>>> = Mutex::new(None);

/// A secret, or the file that holds one.
#[derive(Clone)]
pub enum SecretSource {
    /// The secret itself.
    Text(Vec<u8>),
    /// Its file.
    File(PathBuf),
}

/// Sets the secret of later ids and inits, in the place of the variables'.
#[cfg(feature = "nccl")]
pub(crate) fn set_programs_secret(secret: Option<Vec<u8>>) {
    fork::without_fork(|| *PROGRAMS_SECRET.lock() = secret);
}

pub(super) fn programs_secret() -> Option<(&'static str, SecretSource)> {
    let secret = fork::without_fork(|| PROGRAMS_SECRET.lock().clone())?;
    Some((PROGRAMS_SOURCE, SecretSource::Text(secret)))
}

/// The first of the variables that is set, by its name.
pub(super) fn variables_secret(lookup: Lookup) -> Option<(&'static str, SecretSource)> {
    let own = [SECRET.name, SECRET_FILE.name];
    let torchs = ["TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE"];
    own.into_iter().chain(torchs).find_map(|name| match lookup(name)?.trim() {
        value if value.is_empty() || value.starts_with(INVENTED_SECRET_PREFIX) => None,
        path if name.ends_with("_FILE") => Some((name, SecretSource::File(path.into()))),
        text => Some((name, SecretSource::Text(text.into()))),
    })
}
