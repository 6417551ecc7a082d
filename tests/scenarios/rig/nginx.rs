//! The real nginx, serving a folder on loopback with its default settings.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use super::{Board, Running, eventually};

/// A running nginx, which is stopped when this value is dropped.
pub struct Nginx {
    port: u16,
    files: Board,
    _running: Running,
}

impl Nginx {
    /// Serves `folder` at `/os/`.
    pub fn serving(folder: &str) -> Self {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
        let (port, files) = (free.unwrap().port(), Board::new());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|it| format!("{it}_temp_path {it};")).concat();
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}}
            http {{
                {temporary}
                log_format brief '$status $uri $body_bytes_sent';
                access_log access.log brief;
                server {{ listen 127.0.0.1:{port}; location /os/ {{ alias {folder}/; }} }}
            }}"
        );
        let config = files.write("nginx.conf", config);
        let arguments = ["-p", &files.path(""), "-c", &config, "-e", "stderr"];
        let running = Running::start(Command::new("nginx").args(arguments));
        eventually("nginx listens", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self {
            port,
            files,
            _running: running,
        }
    }

    /// Returns the URL of the folder's file with this `name`.
    pub fn url(&self, name: &str) -> String {
        format!("http://127.0.0.1:{}/os/{name}", self.port)
    }

    /// Returns a line for each request so far, with its status, its path and the bytes sent.
    pub fn log(&self) -> String {
        self.files.text("access.log")
    }

    /// Returns how many bytes nginx has sent of the files whose names end in `suffix`.
    pub fn bytes_sent(&self, suffix: &str) -> usize {
        let log = self.log();
        let lines = log.lines().filter_map(|line| line.rsplit_once(' '));
        let lines = lines.filter(|(start, _)| start.ends_with(suffix));
        lines
            .map(|(_, bytes)| bytes.parse::<usize>().unwrap())
            .sum()
    }
}
