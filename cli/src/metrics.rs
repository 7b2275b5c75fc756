//! The Prometheus endpoint of a long-running command.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use walq::Store;

/// The scrapes that can be under way at once.
const THREADS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 8 << 10;

/// Serves `GET /metrics` until the process ends. Gives the address that it listens on.
pub fn serve(store: &Store, address: SocketAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address);
    let listener =
        Arc::new(listener.with_context(|| format!("cannot serve metrics on {address}"))?);
    for _ in 0..THREADS {
        let (listener, store) = (Arc::clone(&listener), store.clone());
        thread::Builder::new().name("metrics".to_owned()).spawn(move || {
            for stream in listener.incoming() {
                match stream {
                    // A scrape that fails is the scraper's to report.
                    Ok(stream) => drop(answer(stream, &store)),
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
    }
    Ok(listener.local_addr()?)
}

fn answer(mut stream: TcpStream, store: &Store) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    let (mut buffer, mut filled) = ([0; MAX_REQUEST_BYTES], 0);
    let (status, body) = loop {
        // At the deadline this fails, because zero is not a timeout.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let read = stream.read(&mut buffer[filled..])?;
        filled += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&buffer[..filled]);
        let path = request.path.and_then(|path| path.split('?').next());
        break match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) if read > 0 => continue,
            (Ok(httparse::Status::Complete(_)), Some("GET"), Some("/metrics")) => {
                ("200 OK", walq_admin::metrics(store))
            }
            (Ok(httparse::Status::Complete(_)), ..) => ("404 Not Found", String::new()),
            _ => ("400 Bad Request", String::new()),
        };
    };
    stream.set_write_timeout(Some(TIMEOUT))?;
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes())
}
