//! Two layers on one of ureq's connections: TLS, and talking to an HTTP proxy.

use std::fmt;
use std::io::{Read, Write};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};

/// ureq's own takes neither a verifier nor another server name.
pub struct Encrypted {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl Encrypted {
    pub fn handshake(
        plain: Box<dyn Transport>,
        config: ClientConfig,
        name: ServerName<'static>,
        details: &ConnectionDetails,
    ) -> Result<Self, Error> {
        let connection = ClientConnection::new(Arc::new(config), name);
        let mut connection = connection.map_err(std::io::Error::other)?;
        let mut socket = TransportAdapter::new(plain, details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket)?;
        let config = details.config;
        Ok(Self {
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
            stream: StreamOwned::new(connection, socket),
        })
    }
}

impl Transport for Encrypted {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let count = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

/// Turns `GET /path` into `GET http://host/path`. ureq would ask for a tunnel, which
/// most proxies allow only to port 443.
pub struct Forwarded {
    proxy: TransportAdapter,
    origin: String,
    /// Whole lines.
    headers: String,
    is_between_requests: bool,
}

impl Forwarded {
    pub fn new(proxy: TransportAdapter, origin: String, headers: String) -> Self {
        Self {
            proxy,
            origin,
            headers,
            is_between_requests: true,
        }
    }
}

impl Transport for Forwarded {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.proxy.get_mut().buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let mut bytes = self.buffers().output()[..amount].to_vec();
        if std::mem::take(&mut self.is_between_requests) {
            // ureq hands over the request line in one piece.
            for (after, addition) in [(b'\n', &self.headers), (b' ', &self.origin)] {
                let at = bytes.iter().position(|&byte| byte == after);
                let at = at.map_or(bytes.len(), |at| at + 1);
                bytes = [&bytes[..at], addition.as_bytes(), &bytes[at..]].concat();
            }
        }
        self.proxy.set_timeout(timeout);
        Ok(self.proxy.write_all(&bytes)?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.is_between_requests = true;
        self.proxy.get_mut().await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.proxy.get_mut().is_open()
    }
}

impl fmt::Debug for Encrypted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Encrypted")
    }
}

impl fmt::Debug for Forwarded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Forwarded")
    }
}
