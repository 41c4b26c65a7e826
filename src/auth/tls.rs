//! TLS 1.3 with raw public keys (RFC 7250). It shows which key pair the peer holds, and accepts any:
//! the proofs that follow decide whether that process belongs to the job.

use super::identity::{KeyPair, PublicKey};
use crate::os::sync::Mutex;
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, ring as provider};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, Error};
use rustls::{DistinguishedName, KeyLog, ServerConfig, ServerConnection, SignatureScheme};
use std::sync::Arc;
use std::{fmt, io};

/// What precedes an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const PUBLIC_KEY_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

pub struct Session {
    pub state: rustls::Connection,
    pub secrets: Arc<TrafficSecrets>,
}

impl Session {
    pub fn new(pair: &KeyPair, is_client: bool) -> io::Result<Box<Self>> {
        let secrets = Arc::new(TrafficSecrets::default());
        let state = if is_client { client(pair, &secrets) } else { server(pair, &secrets) };
        Ok(Box::new(Self { state: state.map_err(io::Error::other)?, secrets }))
    }

    /// The key that the peer has shown to be its own.
    pub fn peer(&self) -> Option<PublicKey> {
        decode(self.state.peer_certificates()?.first()?).ok()
    }

    /// A value that only the two ends of this session know (RFC 9266).
    pub fn binding(&self) -> io::Result<[u8; 32]> {
        let label = b"EXPORTER-Channel-Binding";
        self.state.export_keying_material([0; 32], label, Some(&[])).map_err(io::Error::other)
    }

    /// Takes in `bytes`, and appends what they decrypt to.
    pub fn decrypt(&mut self, mut bytes: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.state.read_tls(&mut bytes).map_err(corrupt)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let ready = self.state.process_new_packets().map_err(corrupt)?;
            let start = plain.len();
            plain.resize(start + ready.plaintext_bytes_to_read(), 0);
            io::Read::read_exact(&mut self.state.reader(), &mut plain[start..])?;
        }
        Ok(())
    }

    /// Appends the records that are due, and then those of `plain`.
    pub fn encrypt(&mut self, plain: &[u8], records: &mut Vec<u8>) -> io::Result<()> {
        self.state.set_buffer_limit(None);
        io::Write::write_all(&mut self.state.writer(), plain)?;
        while self.state.wants_write() {
            self.state.write_tls(records)?;
        }
        Ok(())
    }
}

pub fn corrupt(cause: impl fmt::Display) -> io::Error {
    let text = format!("bytes were changed, lost or repeated on the way ({cause})");
    io::Error::new(io::ErrorKind::InvalidData, text)
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, which docs/network.md says")]
    let all = provider::default_provider();
    let cipher_suites = vec![provider::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, kx_groups: vec![provider::kx_group::X25519], ..all })
}

fn client(pair: &KeyPair, secrets: &Arc<TrafficSecrets>) -> Result<rustls::Connection, Error> {
    let own = AlwaysResolvesClientRawPublicKeys::new(pair.certified.clone());
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_client_cert_resolver(Arc::new(own));
    (config.resumption, config.enable_sni) = (Resumption::disabled(), false);
    (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
    let unused = ServerName::IpAddress(std::net::Ipv4Addr::UNSPECIFIED.into());
    ClientConnection::new(Arc::new(config), unused).map(Into::into)
}

fn server(pair: &KeyPair, secrets: &Arc<TrafficSecrets>) -> Result<rustls::Connection, Error> {
    let own = AlwaysResolvesServerRawPublicKeys::new(pair.certified.clone());
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(AnyKey))
        .with_cert_resolver(Arc::new(own));
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
    ServerConnection::new(Arc::new(config)).map(Into::into)
}

/// The client's and the server's application traffic secret, which rustls gives to a log alone.
#[derive(Default)]
pub struct TrafficSecrets(pub Mutex<[[u8; 32]; 2]>);

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        let labels = ["CLIENT_TRAFFIC_SECRET_0", "SERVER_TRAFFIC_SECRET_0"];
        if let Some(side) = labels.iter().position(|known| *known == label) {
            self.0.lock()[side].copy_from_slice(secret);
        }
    }
}

impl fmt::Debug for TrafficSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TrafficSecrets")
    }
}

fn decode(encoded: &CertificateDer) -> Result<PublicKey, Error> {
    let key = encoded.strip_prefix(PUBLIC_KEY_PREFIX).and_then(|key| key.try_into().ok());
    key.ok_or(CertificateError::BadEncoding.into())
}

/// Accepts any Ed25519 key that has signed the handshake.
#[derive(Debug)]
struct AnyKey;

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            UnparsedPublicKey::new(&ED25519, decode(key)?)
                .verify(message, signed.signature())
                .map(|()| HandshakeSignatureValid::assertion())
                .map_err(|_| CertificateError::BadSignature.into())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        decode(key).map(|_| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        decode(key).map(|_| ClientCertVerified::assertion())
    }

    signature_checks!();
}
