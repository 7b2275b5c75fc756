//! TLS for the server's sockets.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;

use mio::net::TcpStream;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};

use crate::Error;

/// A server's certificate and key.
#[derive(Clone, Debug)]
pub struct Tls(Arc<ServerConfig>);

impl Tls {
    /// Reads a certificate chain, the server's own first, and its private key from PEM files.
    ///
    /// # Errors
    /// If either cannot be read, or they do not belong together.
    pub fn read(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        let (chain, key) = (chain.as_ref(), key.as_ref());
        let certificates = CertificateDer::pem_file_iter(chain)
            .and_then(Iterator::collect)
            .map_err(|e| Error::invalid(format!("cannot read certificates in {chain:?}: {e}")))?;
        let secret = PrivateKeyDer::from_pem_file(key)
            .map_err(|e| Error::invalid(format!("cannot read a private key in {key:?}: {e}")))?;
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is far lighter to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_no_client_auth().with_single_cert(certificates, secret)
            })
            .map(|config| Self(config.into()))
            .map_err(|e| Error::invalid(format!("cannot use {chain:?} with {key:?}: {e}")))
    }

    pub(crate) fn accept(&self, tcp: TcpStream) -> io::Result<TlsStream> {
        Ok(TlsStream { tcp, tls: ServerConnection::new(self.0.clone()).map_err(io::Error::other)? })
    }
}

/// Unlike `rustls::StreamOwned`, it reads while its writes are blocked, so a client that is
/// slow to take deliveries still has its acks and heartbeats heard.
pub(crate) struct TlsStream {
    tcp: TcpStream,
    tls: ServerConnection,
}

impl Read for TlsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                done => return done,
            }
            self.tls.read_tls(&mut self.tcp)?;
            self.tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        self.tls.writer().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.tcp)?;
        }
        Ok(())
    }
}

impl Drop for TlsStream {
    fn drop(&mut self) {
        self.tls.send_close_notify();
        // A courtesy, which also carries any alert: the peer may be gone.
        let _ = self.flush();
    }
}
