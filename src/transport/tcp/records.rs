//! TLS 1.3's record layer (RFC 8446, section 5), for a session that rustls has set up.
//!
//! It takes over the traffic secrets, as a kernel's TLS does, and works in place in a connection's
//! buffers. That saves two copies and an allocation for each record. The tests hold it to rustls.

use super::buffer::{BLOCK_BYTES, Buffer};
use crate::auth::TrafficSecret;
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use std::io;

pub const LARGEST_CONTENT: usize = 16 << 10;
const HEADER: usize = 5;
const TAG: usize = 16;
const LARGEST_BODY: usize = LARGEST_CONTENT + 256;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
/// A KeyUpdate that asks for none in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
/// AES-GCM keeps its safety margin for 2^24.5 records.
const RECORDS_A_KEY: u64 = if cfg!(test) { 100 } else { 1 << 23 };

/// One direction of a connection.
pub struct Cipher {
    secret: [u8; 32],
    key: LessSafeKey,
    iv: [u8; 12],
    sequence: u64,
}

/// HKDF-Expand-Label with no context, for at most one block.
fn expand<const N: usize>(secret: &[u8; 32], label: &[u8]) -> [u8; N] {
    let info = [&[0, N as u8, 6 + label.len() as u8][..], b"tls13 ", label, &[0, 1]].concat();
    let block = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), &info);
    *block.as_ref().first_chunk().expect("a block is long enough")
}

fn header(body: usize) -> [u8; HEADER] {
    [APPLICATION_DATA, 3, 3, (body >> 8) as u8, body as u8]
}

fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "bytes were changed, lost or repeated on the way")
}

impl Cipher {
    pub fn new(TrafficSecret { secret, sequence }: TrafficSecret) -> Self {
        let key = UnboundKey::new(&AES_128_GCM, &expand::<16>(&secret, b"key"));
        let key = LessSafeKey::new(key.expect("the key has AES-128's length"));
        Self { secret, key, iv: expand(&secret, b"iv"), sequence }
    }

    fn update(&mut self) {
        *self =
            Self::new(TrafficSecret { secret: expand(&self.secret, b"traffic upd"), sequence: 0 });
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()).for_each(|(iv, byte)| *iv ^= byte);
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// Appends the records for a short `prefix` and then `payload` to `output`, which is never leased.
    pub fn seal(
        &mut self,
        mut prefix: &[u8],
        mut payload: &[u8],
        output: &mut Buffer,
    ) -> io::Result<()> {
        while prefix.len() + payload.len() > 0 {
            if self.sequence >= RECORDS_A_KEY {
                self.seal_one([&KEY_UPDATE, &[], &[HANDSHAKE]], output)?;
                self.update();
            }
            let (part, rest) = payload.split_at(payload.len().min(LARGEST_CONTENT - prefix.len()));
            self.seal_one([prefix, part, &[APPLICATION_DATA]], output)?;
            (prefix, payload) = (&[], rest);
        }
        Ok(())
    }

    fn seal_one(&mut self, parts: [&[u8]; 3], output: &mut Buffer) -> io::Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        let header = header(len + TAG);
        // With room for it all, no plaintext is ever left in the output.
        output.room(HEADER + len + TAG, BLOCK_BYTES)?;
        [&header[..]].iter().chain(&parts).try_for_each(|part| output.append(part, BLOCK_BYTES))?;
        let nonce = self.next_nonce();
        // SAFETY: the output is never leased.
        let content = unsafe { output.tail(len) };
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), content);
        output.append(tag.expect("a record is short enough").as_ref(), BLOCK_BYTES)
    }

    /// Replaces the whole records at the start of `bytes` by their data, and moves the rest up behind
    /// that. Gives the lengths of both, and an error if the rest starts with a bad record.
    pub fn open(&mut self, bytes: &mut [u8]) -> (usize, io::Result<usize>) {
        let (mut plain, mut at) = (0, 0);
        while let Some(&found) = bytes[at..].first_chunk::<HEADER>() {
            let body = usize::from(u16::from_be_bytes([found[3], found[4]]));
            if found != header(body) || body > LARGEST_BODY {
                return (plain, Err(corrupt()));
            }
            let Some(record) = bytes.get_mut(plain..at + HEADER + body) else { break };
            let (nonce, sealed) = (self.next_nonce(), at + HEADER - plain..);
            let content = self.key.open_within(nonce, Aad::from(found), record, sealed);
            // Zeros may pad the content after its type.
            let content = content.ok().and_then(|content| {
                let end = content.iter().rposition(|byte| *byte != 0)?;
                Some((content[end], &content[..end]))
            });
            match content {
                Some((APPLICATION_DATA, data)) => plain += data.len(),
                Some((HANDSHAKE, message)) if message == KEY_UPDATE => self.update(),
                _ => return (plain, Err(corrupt())),
            }
            at += HEADER + body;
        }
        if at > plain {
            bytes.copy_within(at.., plain);
        }
        (plain, Ok(bytes.len() - at))
    }
}
