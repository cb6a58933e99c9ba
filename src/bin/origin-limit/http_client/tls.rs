//! A TLS connector for `ureq`, whose built-in one does not accept a custom certificate verifier.

use std::io::{Read, Write};
use std::sync::Arc;

use origin_limit::crypto::{ServerVerifier, TlsErrorHints, TrustStore, create_client_builder};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, Transport,
    TransportAdapter,
};

const TLS_ERROR_HINTS: TlsErrorHints = TlsErrorHints {
    ca_option: "--ca-file",
    client_certificate: "use a listener that requires no client certificate",
    plaintext_server: "if the port does not use TLS, use http://",
};

#[derive(Debug)]
pub struct TlsConnector(Arc<ClientConfig>);

pub struct TlsTransport {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl TlsConnector {
    pub fn new(trust_store: TrustStore) -> Self {
        let verifier = ServerVerifier::new(Arc::new(trust_store), Vec::new());
        let builder = create_client_builder().dangerous();
        let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
        Self(Arc::new(builder.with_no_client_auth()))
    }
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Either<In, TlsTransport>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        transport: Option<In>,
    ) -> Result<Option<Self::Out>, Error> {
        let transport = match transport {
            Some(transport) if details.needs_tls() => transport,
            plaintext => return Ok(plaintext.map(Either::A)),
        };
        let host = details.uri.host().unwrap_or_default();
        let server_name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| Error::Tls("the URL's host must be a DNS name or an IP address"))?;
        let mut connection = ClientConnection::new(self.0.clone(), server_name)?;
        let mut socket = TransportAdapter::new(transport.boxed(), details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection
            .complete_io(&mut socket)
            .map_err(|error| TLS_ERROR_HINTS.annotate_handshake_error(error))?;
        let config = details.config;
        Ok(Some(Either::B(TlsTransport {
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
            stream: StreamOwned::new(connection, socket),
        })))
    }
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, byte_count: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream
            .write_all(&self.buffers.output()[..byte_count])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let result = self.stream.read(self.buffers.input_append_buf());
        let byte_count = result.map_err(|error| TLS_ERROR_HINTS.annotate_error(error))?;
        self.buffers.input_appended(byte_count);
        Ok(byte_count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for TlsTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("TlsTransport").finish_non_exhaustive()
    }
}
