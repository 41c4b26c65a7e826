//! A job's key, and how a process comes by it.
//!
//! A unique id or the user's secret gives every rank the key. Otherwise the process that hosts the
//! init makes one up, and gives it to each rank that proves its right to it.

use super::identity::{KeyPair, PublicKey};
use super::secret::{Secret, key_file_path};
use crate::error::{Error, Result};
use crate::logging;
use crate::os::{self, net::Socket, sync::Mutex};
use crate::wire::{self, Key, Name};
use std::collections::HashSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Who is given the job's key.
enum Admission {
    /// No one: every rank has it.
    Closed,
    /// Whoever knows the key file. On a Unix socket, it is enough to be the same user and to have the
    /// same path, so a job on one host never opens the file.
    KeyFile { path: Vec<u8>, contents: Mutex<Option<Secret>> },
    /// Whoever holds one of these key pairs. The ranks take the key from `host` alone, or if that is
    /// `None`, from the process that they dial by name.
    PublicKeys { host: Option<PublicKey>, ranks: HashSet<PublicKey> },
}

pub struct Keyring {
    /// Names the job. It is no secret.
    pub tag: Name,
    admission: Admission,
    secret: Option<Secret>,
    key: Mutex<Option<Key>>,
    refusals: AtomicU32,
}

impl Keyring {
    fn new(tag: Name, admission: Admission, secret: Option<Secret>) -> Self {
        Self { tag, admission, secret, key: Mutex::new(None), refusals: AtomicU32::new(0) }
    }

    /// For ranks that all know `base`, and `secret` if there is one.
    pub fn shared(tag: Name, base: &[u8], secret: Option<Secret>) -> Self {
        let keyring = Self::new(tag, Admission::Closed, secret);
        *keyring.key.lock() = Some(keyring.mix(base));
        keyring
    }

    /// For the ranks of one user. If they `may_span_hosts`, they need the same home.
    pub fn of_user(tag: Name, may_span_hosts: bool) -> Self {
        let path = key_file_path().ok().filter(|_| may_span_hosts).unwrap_or_default();
        let path = path.into_os_string().into_encoded_bytes();
        Self::new(tag, Admission::KeyFile { path, contents: Mutex::new(None) }, None)
    }

    /// For ranks that have exchanged public keys. Only the init's host needs to list `ranks`.
    pub fn of_public_keys(
        tag: Name,
        host: Option<PublicKey>,
        ranks: &[PublicKey],
        secret: Option<Secret>,
    ) -> Self {
        let ranks = ranks.iter().copied().collect();
        Self::new(tag, Admission::PublicKeys { host, ranks }, secret)
    }

    /// Reads the key file now, for a job that is known to need it.
    pub fn with_key_file(self) -> Result<Self> {
        self.proof_key(true, false).map(|_| self)
    }

    /// The keys for the communicators of the init that has just given this process its key, if
    /// another init at the same address could replace that key.
    pub fn for_communicators(&self) -> Option<Self> {
        let key =
            self.key.lock().filter(|_| matches!(self.admission, Admission::KeyFile { .. }))?;
        Some(Self::shared(wire::digest(&[b"tag", &self.tag, &key.0]), &key.0, None))
    }

    pub fn has_same_secret(&self, other: &Self) -> bool {
        let digest = |keyring: &Self| keyring.secret.as_ref().map(|secret| secret.digest);
        digest(self) == digest(other)
    }

    /// Shows knowledge of the job's key over a connection that another job made. A process that has
    /// not been given the key by now hosts the init, and makes it.
    pub fn ticket(&self) -> Result<Name> {
        let own = KeyPair::own()?;
        Ok(wire::digest(&[
            b"ticket",
            &self.key.lock().get_or_insert_with(|| own.derive(&self.tag)).0,
        ]))
    }

    fn mix(&self, base: &[u8]) -> Key {
        let secret = self.secret.as_ref().map_or(&[][..], |secret| &secret.digest);
        Key(wire::digest(&[b"key", &self.tag, base, secret]))
    }

    /// Whether a dial must ask for the key. Another init at a known address may have another host.
    pub fn wants_key(&self, is_to_known_address: bool) -> bool {
        !matches!(self.admission, Admission::Closed)
            && (is_to_known_address || self.key.lock().is_none())
    }

    /// The key that both ends prove. `is_private` says that they are one user's, on a Unix socket.
    pub(super) fn proof_key(&self, wants_key: bool, is_private: bool) -> Result<Key> {
        match &self.admission {
            Admission::KeyFile { path, .. } if wants_key && is_private => Ok(self.mix(path)),
            Admission::KeyFile { contents, .. } if wants_key => {
                let mut contents = contents.lock();
                let secret = contents.take().map_or_else(Secret::of_key_file, Ok)?;
                Ok(Key(wire::digest(&[b"key file", &self.tag, &contents.insert(secret).digest])))
            }
            Admission::PublicKeys { .. } if wants_key => Ok(self.mix(&[])),
            // With no key yet, nothing must match.
            _ => self.key.lock().map_or_else(|| os::random().map(Key), Ok),
        }
    }

    /// The job's key, if `rank` may have it.
    pub(super) fn give(&self, host: &KeyPair, rank: &PublicKey) -> Option<Key> {
        match &self.admission {
            Admission::Closed => None,
            Admission::PublicKeys { ranks, .. } if !ranks.contains(rank) => None,
            _ => Some(*self.key.lock().get_or_insert_with(|| host.derive(&self.tag))),
        }
    }

    /// Whether the init's host is known to have another key pair than this.
    pub(super) fn has_other_host(&self, public: &PublicKey) -> bool {
        matches!(&self.admission, Admission::PublicKeys { host: Some(host), .. } if host != public)
    }

    /// Takes `key` as the job's, unless `giver` is not its host.
    pub(super) fn take(&self, key: Key, giver: &PublicKey) -> bool {
        if self.has_other_host(giver) {
            return false;
        }
        *self.key.lock() = Some(key);
        true
    }

    /// What to do about a peer whose key differs.
    pub(super) fn cure(&self) -> String {
        let cure = "set the same COLLRS_SECRET on every rank";
        match (&self.secret, &self.admission) {
            (Some(secret), _) => format!("{cure} (this one's key is from {})", secret.source),
            (None, Admission::KeyFile { .. }) => {
                let path = key_file_path().unwrap_or("~/.config/collrs/key".into());
                format!("{cure}, or run them as one user and copy {} to every host", path.display())
            }
            (None, Admission::Closed) => format!("{cure}, or on none (this one has none)"),
            (None, Admission::PublicKeys { .. }) => format!(
                "either the process is no rank of this job, or only some have a secret: {cure}, or \
                 on none (mpirun needs -x COLLRS_SECRET)"
            ),
        }
    }

    /// Logs why this process could not check a proof, at the pace of the refusal that follows.
    pub(super) fn note_lack_of_key(&self, error: &Error) {
        if self.refusals.load(Relaxed).wrapping_add(1).is_power_of_two() {
            logging::emit!(Warn, "{error}");
        }
    }

    /// Logs that a process has named this job and lacked its key: a warning, ever more seldom.
    pub(super) fn note_refusal(&self, socket: &Socket) {
        let count = self.refusals.fetch_add(1, Relaxed).wrapping_add(1);
        let level = if count.is_power_of_two() { log::Level::Warn } else { log::Level::Debug };
        let address = socket.peer_addr().ok().and_then(|address| address.as_socket());
        let place = address.map_or("this host".into(), |it| it.ip().to_canonical().to_string());
        let cure = self.cure();
        logging::write(
            level,
            format_args!(
                "refused a process on {place} (attempt {count}): its key differs. The job goes on. \
                 If that was one of its ranks: {cure}"
            ),
        );
    }
}
