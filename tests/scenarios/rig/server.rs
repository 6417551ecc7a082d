//! A web server on loopback that can misbehave in any way that a test wants.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

/// A request that a [`Server`] has received.
#[derive(Clone)]
pub struct Request {
    /// How many requests the server had received before this one.
    pub number: usize,
    pub peer: Ipv4Addr,
    pub method: String,
    pub path: String,
    /// The request's headers in lower case, one on each line.
    pub headers: String,
    pub body: String,
}

impl Request {
    /// Returns the offset at which the request's `Range` starts, or `None` if the request asks for
    /// the file from its first byte.
    pub fn offset(&self) -> Option<usize> {
        Some(self.range()?.0).filter(|&start| start > 0)
    }

    fn range(&self) -> Option<(usize, Option<usize>)> {
        let (_, range) = self.headers.split_once("range: bytes=")?;
        let (first, last) = range.lines().next()?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()))
    }
}

trait Socket: Read + Write {}
impl<T: Read + Write> Socket for T {}

/// The connection on which a handler answers a request. It closes when the handler returns.
pub struct Reply(BufReader<Box<dyn Socket>>, Arc<AtomicUsize>);

impl Reply {
    /// Sends `bytes` as they are.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        // A failed write is ignored, because the client may hang up at any time.
        let _ = self.0.get_mut().write_all(bytes);
        self
    }

    /// Sends the status line and the `headers`, each of which has to end with CRLF.
    pub fn head(&mut self, status: u16, headers: &str) -> &mut Self {
        self.raw(format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}\r\n").as_bytes())
    }

    /// Sends a complete answer with this status and body.
    pub fn whole(&mut self, status: u16, body: &[u8]) {
        self.head(status, &format!("Content-Length: {}\r\n", body.len()))
            .raw(body);
    }

    /// Answers as a static file server does: with the range of `file` that the request asks for, or
    /// else with the whole file.
    pub fn range(&mut self, file: &[u8], request: &Request) {
        let Some((start, last)) = request.range() else {
            self.1.fetch_add(file.len(), Relaxed);
            return self.whole(200, file);
        };
        let end = last.map_or(file.len(), |last| file.len().min(last + 1));
        if start >= end {
            return self.whole(416, b"");
        }
        let (length, last, total) = (end - start, end - 1, file.len());
        self.1.fetch_add(length, Relaxed);
        let headers =
            format!("Content-Length: {length}\r\nContent-Range: bytes {start}-{last}/{total}\r\n");
        self.head(206, &headers).raw(&file[start..end]);
    }

    /// Announces `file` from `offset` to its last byte, but sends it only up to `end`. The status
    /// is 206 if there is an `offset`, and otherwise 200 for the whole file.
    pub fn part(&mut self, file: &[u8], offset: Option<usize>, end: usize) -> &mut Self {
        let (start, total) = (offset.unwrap_or(0), file.len());
        let length = format!("Content-Length: {}\r\n", total - start);
        match offset {
            Some(_) => self.head(
                206,
                &format!(
                    "{length}Content-Range: bytes {start}-{}/{total}\r\n",
                    total - 1
                ),
            ),
            None => self.head(200, &length),
        };
        self.raw(&file[start..end.min(total)])
    }

    /// Sends these bytes again and again, until the client hangs up.
    pub fn endlessly(&mut self, bytes: &[u8]) {
        while self.0.get_mut().write_all(bytes).is_ok() {}
    }

    /// Sends these bytes every 20 ms, until the client hangs up.
    pub fn slowly(&mut self, bytes: &[u8]) {
        while self.0.get_mut().write_all(bytes).is_ok() {
            thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    /// Sends nothing more, and keeps the connection open until the client hangs up.
    pub fn stall(&mut self) {
        let _ = io::copy(&mut self.0, &mut io::sink());
    }
}

/// A web server on a free port, which records its requests. It goes on serving after this value is
/// dropped.
pub struct Server {
    base: String,
    requests: Arc<Mutex<Vec<Request>>>,
    sent: Arc<AtomicUsize>,
}

impl Server {
    /// Starts a plain HTTP server that calls `handler` for each request.
    pub fn new(handler: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Self {
        Self::start(None, handler)
    }

    /// Starts a server that serves `file` under every path, and supports `Range`.
    pub fn of(file: Vec<u8>) -> Self {
        Self::new(move |request, reply| reply.range(&file, request))
    }

    /// Starts a server that answers its first request with the first MiB of `file`, and then
    /// stalls. Later requests get the file from the offset that they ask for.
    pub fn stalling(file: Vec<u8>) -> Self {
        Self::new(move |request, reply| match request.number {
            0 => reply.part(&file, None, 1 << 20).stall(),
            _ => _ = reply.part(&file, request.offset(), usize::MAX),
        })
    }

    /// Starts a server that calls `handler` for each request. It uses HTTPS if `tls` is given.
    pub fn start(
        tls: Option<rustls::ServerConfig>,
        handler: impl Fn(&Request, &mut Reply) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let base = format!("{scheme}://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let sent = Arc::<AtomicUsize>::default();
        let shared = Arc::new((handler, tls.map(Arc::new), requests.clone(), sent.clone()));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    let (handler, tls, requests, sent) = &*shared;
                    let Ok(SocketAddr::V4(peer)) = socket.peer_addr() else {
                        return;
                    };
                    let socket: Box<dyn Socket> =
                        match tls.clone().map(rustls::ServerConnection::new) {
                            Some(tls) => Box::new(rustls::StreamOwned::new(tls.unwrap(), socket)),
                            None => Box::new(socket),
                        };
                    let mut reply = Reply(BufReader::new(socket), sent.clone());
                    if let Some(mut request) = read_request(&mut reply.0, *peer.ip()) {
                        let mut requests = requests.lock().unwrap();
                        request.number = requests.len();
                        requests.push(request.clone());
                        drop(requests);
                        handler(&request, &mut reply);
                    }
                });
            }
        });
        Self {
            base,
            requests,
            sent,
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.base)
    }

    pub fn port(&self) -> u16 {
        self.base.rsplit(':').next().unwrap().parse().unwrap()
    }

    /// Returns how many requests have asked for a file from its first byte.
    pub fn downloads(&self) -> usize {
        let requests = self.requests().into_iter();
        requests
            .filter(|request| request.offset().is_none())
            .count()
    }

    /// Returns how many bytes [`Reply::range`] has sent.
    pub fn bytes_sent(&self) -> usize {
        self.sent.load(Relaxed)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(socket: &mut impl BufRead, peer: Ipv4Addr) -> Option<Request> {
    let mut lines = socket
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let headers = lines
        .map(|line| line.to_lowercase() + "\n")
        .collect::<String>();
    let length = headers
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = io::read_to_string(socket.take(length.unwrap_or(0))).ok()?;
    let mut words = first.split(' ').map(String::from);
    Some(Request {
        number: 0,
        peer,
        method: words.next()?,
        path: words.next()?,
        headers,
        body,
    })
}
