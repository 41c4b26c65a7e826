//! A connection whose two ends have proved themselves.

use super::tls::Session;
use crate::os::net::Socket;
use std::io;

pub struct Connection {
    pub socket: Socket,
    /// Whether this end made the connection.
    pub dialed: bool,
    pub(super) tls: Option<Box<Session>>,
}

/// One direction of TLS_AES_128_GCM_SHA256: its traffic secret, and its next record's number.
pub struct TrafficSecret {
    pub secret: [u8; 32],
    pub sequence: u64,
}

impl Connection {
    #[cfg(test)]
    pub fn clear(socket: Socket, dialed: bool) -> Self {
        Self { socket, dialed, tls: None }
    }

    /// The bytes to send for `plain`. They must be sent whole, and in the order of these calls.
    pub fn seal(&mut self, plain: Vec<u8>) -> io::Result<Vec<u8>> {
        let Some(tls) = &mut self.tls else { return Ok(plain) };
        let mut records = Vec::new();
        tls.encrypt(&plain, &mut records).map(|()| records)
    }

    /// Appends what `received` stands for to `plain`. Bytes that were tampered with are `InvalidData`.
    pub fn open(&mut self, received: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => tls.decrypt(received, plain),
            None => io::Write::write_all(plain, received),
        }
    }

    /// For a caller that protects the records itself: the socket, and unless the connection is
    /// clear, the secrets for sending and for receiving. No byte past the handshake has been read.
    pub fn into_parts(self) -> io::Result<(Socket, Option<[TrafficSecret; 2]>)> {
        let Some(tls) = self.tls else { return Ok((self.socket, None)) };
        let [client, server] = *tls.secrets.0.lock();
        let [send, receive] = if self.dialed { [client, server] } else { [server, client] };
        let keys = tls.state.dangerous_extract_secrets().map_err(io::Error::other)?;
        let secrets = [(send, keys.tx.0), (receive, keys.rx.0)];
        Ok((
            self.socket,
            Some(secrets.map(|(secret, sequence)| TrafficSecret { secret, sequence })),
        ))
    }
}
