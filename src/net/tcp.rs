//! Opens a TCP connection to a host that may have several addresses, of which some stay silent.
//!
//! ureq tries one address after the other, and gives the first more than half of the timeout. This
//! module races the addresses instead, as RFC 8305 (Happy Eyeballs) describes.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::time::Instant;
use ureq::unversioned::transport::{
    ConnectionDetails, Connector, NextTimeout, TcpConnector, Transport,
};

/// How long an attempt runs before the next address is tried beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Whether IPv4 has won the last race against IPv6. IPv4 then starts first, so that a network
/// whose IPv6 is broken does not delay every connection.
static HAS_IPV4_WON: AtomicBool = AtomicBool::new(false);

/// Resolves the host of `uri`, and connects to the first of its addresses that answers. The
/// `timeout` for connecting counts from `start`.
pub fn connect(
    uri: &Uri,
    config: &Config,
    timeout: NextTimeout,
    start: Instant,
) -> Result<Box<dyn Transport>, Error> {
    let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
    Ok(connect_to_any(&addresses, uri, config, timeout, start)?.1)
}

/// A resolver that returns only the address that answers first. It serves ureq's SOCKS connector,
/// which cannot be handed an open connection.
#[derive(Debug)]
pub struct ProbingResolver;

impl Resolver for ProbingResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        if addresses.len() == 1 {
            return Ok(addresses);
        }
        let (winner, _) = connect_to_any(&addresses, uri, config, timeout, Instant::now())?;
        Ok(only(winner))
    }
}

/// Returns the first of `addresses` that answers, and the connection to it.
fn connect_to_any(
    addresses: &[SocketAddr],
    uri: &Uri,
    config: &Config,
    timeout: NextTimeout,
    start: Instant,
) -> Result<(SocketAddr, Box<dyn Transport>), Error> {
    let (uri, config) = (uri.clone(), config.clone());
    let attempt = move |address| {
        let details = ConnectionDetails {
            uri: &uri,
            addrs: only(address),
            config: &config,
            request_level: false,
            resolver: &DefaultResolver::default(),
            now: start,
            timeout,
            current_time: Arc::new(Instant::now),
            // TCP needs no other connector, and slotup never shuts an agent down.
            run_connector: Arc::new(|_| Err(Error::ConnectionFailed)),
            register_shutdown: Arc::new(|_| Ok(())),
        };
        let socket = TcpConnector::default().connect(&details, None::<()>)?;
        Ok((address, socket.ok_or(Error::ConnectionFailed)?.boxed()))
    };
    if let [address] = addresses {
        return attempt(*address);
    }
    let (winner, socket) = race(&interleave(addresses, HAS_IPV4_WON.load(Relaxed)), attempt)?;
    if addresses.iter().any(|it| it.is_ipv4() != winner.is_ipv4()) {
        HAS_IPV4_WON.store(winner.is_ipv4(), Relaxed);
    }
    Ok((winner, socket))
}

fn only(address: SocketAddr) -> ResolvedSocketAddrs {
    let mut addresses = DefaultResolver::default().empty();
    addresses.push(address);
    addresses
}

/// Orders the addresses so that IPv4 and IPv6 take turns. The resolver's first address stays first,
/// unless `starts_with_ipv4` is set.
fn interleave(addresses: &[SocketAddr], starts_with_ipv4: bool) -> Vec<SocketAddr> {
    let is_ipv4_first = starts_with_ipv4 || addresses.first().is_some_and(SocketAddr::is_ipv4);
    let (first, second): (Vec<_>, Vec<_>) = addresses
        .iter()
        .partition(|it| it.is_ipv4() == is_ipv4_first);
    let turns = (0..addresses.len()).flat_map(|turn| [first.get(turn), second.get(turn)]);
    turns.flatten().copied().collect()
}

/// Runs `attempt` for each address on a thread of its own, and returns the first success.
///
/// The next attempt starts when one fails, or after [`ATTEMPT_DELAY`]. Earlier attempts go on
/// meanwhile, so an address on a slow link keeps the whole timeout.
fn race<T: Send + 'static>(
    addresses: &[SocketAddr],
    attempt: impl Fn(SocketAddr) -> Result<T, Error> + Clone + Send + 'static,
) -> Result<T, Error> {
    let (sender, results) = mpsc::channel();
    let mut errors = Vec::new();
    for &address in addresses {
        let (sender, attempt) = (sender.clone(), attempt.clone());
        thread::Builder::new().spawn(move || _ = sender.send(attempt(address)))?;
        match results.recv_timeout(ATTEMPT_DELAY) {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => errors.push(error),
            Err(_) => {}
        }
    }
    drop(sender);
    for result in results {
        match result {
            Ok(connection) => return Ok(connection),
            Err(error) => errors.push(error),
        }
    }
    // That a board has no route for IPv6 says nothing about the server, so another error is better.
    let has_route = |error: &Error| match error {
        Error::Io(cause) => cause.kind() != ErrorKind::NetworkUnreachable,
        _ => true,
    };
    let error = errors.into_iter().max_by_key(has_route);
    Err(error.unwrap_or(Error::HostNotFound))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn addresses() -> [SocketAddr; 4] {
        ["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4"].map(|it| it.parse().unwrap())
    }

    #[test]
    fn the_two_families_take_turns() {
        for (starts_with_ipv4, ports) in [(false, [1, 4, 2, 3]), (true, [4, 1, 2, 3])] {
            let ordered = interleave(&addresses(), starts_with_ipv4);
            assert!(ordered.iter().map(SocketAddr::port).eq(ports));
        }
    }

    #[test]
    fn a_slow_address_still_wins_after_all_others_have_been_tried() {
        let last_has_started = Arc::new(Barrier::new(2));
        let winner = race(&addresses(), move |address| {
            if matches!(address.port(), 1 | 4) {
                last_has_started.wait();
            }
            match address.port() {
                1 => Ok(address),
                2 => loop {
                    thread::park();
                },
                _ => Err(Error::ConnectionFailed),
            }
        });
        assert_eq!(winner.unwrap().port(), 1);
    }

    #[test]
    fn a_missing_route_does_not_hide_a_refusal() {
        let failure = race::<()>(&addresses(), |address| {
            Err(Error::Io(match address.port() {
                2 => ErrorKind::ConnectionRefused.into(),
                _ => ErrorKind::NetworkUnreachable.into(),
            }))
        });
        assert!(matches!(failure, Err(Error::Io(it)) if it.kind() == ErrorKind::ConnectionRefused));
    }
}
