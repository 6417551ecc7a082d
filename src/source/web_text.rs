//! Reads a document from a web server, and keeps its text for later conditional requests.

use anyhow::Result;

use super::cache::Cache;
use crate::fault::fail;
use crate::net::{Url, Validators, Web};
use crate::{config, text};

/// The last text of each document whose validators can be trusted.
static TEXTS: Cache<Url, (Validators, String)> = Cache::new();

/// Fetches the text at `url`, whatever the cache holds.
pub fn read(url: &Url, settings: &config::DownloadSettings) -> Result<String> {
    fetch(url, settings, None)
}

/// Returns the cached text of `url` if the server confirms it, and otherwise the new text.
pub fn poll(url: &Url, settings: &config::DownloadSettings) -> Result<String> {
    fetch(url, settings, TEXTS.get(url).as_deref())
}

fn fetch(
    url: &Url,
    settings: &config::DownloadSettings,
    cached: Option<&(Validators, String)>,
) -> Result<String> {
    let mut web = Web::new(url.clone(), settings)?;
    let response = web.get_if_changed(cached.map(|(validators, _)| validators))?;
    if let Some((_, text)) = cached.filter(|(it, _)| it.are_confirmed_by(&response)) {
        return Ok(text.clone());
    }
    let validators = Validators::of(&response);
    let text = text::read(&web.read_body(response)?[..])?;
    if text::is_web_page(text.as_bytes()) {
        fail!(
            SourceUnavailable,
            "{url} sent a web page in place of the document"
        );
    }
    match validators {
        Some(validators) => _ = TEXTS.insert(url.clone(), (validators, text.clone())),
        None => TEXTS.remove(url),
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    const OLD: &str = "200 OK\r\nETag: \"a\"\r\nLast-Modified: Thu, 01 Jan 2015 00:00:00 GMT\r\n\
                       Date: Thu, 01 Jan 2015 00:00:02 GMT";
    const YOUNG: &str = "200 OK\r\nETag: \"a\"\r\nLast-Modified: Thu, 01 Jan 2015 00:00:00 GMT\r\n\
                         Date: Thu, 01 Jan 2015 00:00:01 GMT";
    const UNCHANGED: &str = "304 Not Modified";

    /// Starts a server that sends these heads in turn, each with its number as the body. The thread
    /// returns how many conditions each request has had.
    fn serve(heads: &'static [&str]) -> (Url, thread::JoinHandle<Vec<usize>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/stable", listener.local_addr().unwrap());
        let answer = move |(number, head)| {
            let (mut socket, _) = listener.accept().unwrap();
            let lines = BufReader::new(&socket).lines().map(Result::unwrap);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            assert!(lines.contains(&"cache-control: no-cache".into()));
            let rest = "Connection: close\r\nContent-Length: 1";
            let response = format!("HTTP/1.1 {head}\r\n{rest}\r\n\r\n{number}");
            socket.write_all(response.as_bytes()).unwrap();
            lines.iter().filter(|line| line.starts_with("if-")).count()
        };
        let server = thread::spawn(move || heads.iter().enumerate().map(answer).collect());
        (url.parse().unwrap(), server)
    }

    fn polls<const N: usize>(url: &Url) -> [String; N] {
        [(); N].map(|()| poll(url, &Default::default()).unwrap_or("error".into()))
    }

    #[test]
    fn a_poll_is_conditional_and_hides_no_error_and_a_read_is_unconditional() {
        let (url, server) = serve(&[OLD, UNCHANGED, "404 Not Found", OLD, UNCHANGED, OLD]);
        assert_eq!(read(&url, &Default::default()).unwrap(), "0");
        assert_eq!(polls(&url), ["0", "error", "3", "3"]);
        assert_eq!(read(&url, &Default::default()).unwrap(), "5");
        assert_eq!(server.join().unwrap(), [0, 2, 2, 2, 2, 0]);
    }

    #[test]
    fn the_validators_of_a_file_that_has_just_changed_are_not_used() {
        let (url, server) = serve(&[OLD, YOUNG, UNCHANGED, "200 OK\r\nETag: \"b\"", UNCHANGED]);
        assert_eq!(polls(&url), ["0", "1", "error", "3", "3"]);
        assert_eq!(server.join().unwrap(), [0, 2, 0, 0, 1]);
    }

    #[test]
    fn validators_follow_a_redirect_only_to_the_url_that_gave_them() {
        const TO_V1: &str = "302 Found\r\nLocation: /v1";
        const TO_V2: &str = "302 Found\r\nLocation: /v2";
        let (url, server) = serve(&[TO_V1, OLD, TO_V1, UNCHANGED, TO_V2, OLD]);
        assert_eq!(polls(&url), ["1", "1", "5"]);
        assert_eq!(server.join().unwrap(), [0, 0, 0, 2, 0, 0]);
    }
}
