//! Just enough HTTP/1.0 to serve one page and fetch one document.

use std::io::{self, BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, ensure};
use socket2::Socket;

use crate::{Endpoint, Server};

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const MAX_RESPONSE_BYTES: u64 = 16 << 20;

/// Answers every request at `endpoint` with `page`.
pub fn serve(endpoint: Endpoint, page: &str) -> Result<Server> {
    let response = format!(
        "HTTP/1.0 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\
         Content-Length: {}\r\n\r\n{page}",
        page.len()
    );
    Server::start(endpoint, move |connection| {
        let _ = answer(&connection, &response);
    })
}

fn answer(mut connection: &Socket, response: &str) -> io::Result<()> {
    // Closing with the request unread would reset the connection and lose the response.
    for line in BufReader::new(connection.take(MAX_REQUEST_BYTES)).lines() {
        if line?.is_empty() {
            return connection.write_all(response.as_bytes());
        }
    }
    Ok(())
}

/// Requests `path` over `connection` and returns the body. Any status but 200 is an error.
pub fn get(mut connection: Socket, host: &str, path: &str) -> Result<String> {
    connection.write_all(format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    connection.take(MAX_RESPONSE_BYTES).read_to_string(&mut response)?;
    let (head, body) =
        response.split_once("\r\n\r\n").with_context(|| format!("{host} sent no HTTP response"))?;
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.split(' ').nth(1) == Some("200"), "{host} answered {status:?}");
    Ok(body.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_served_until_the_server_is_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let endpoint = Endpoint::Unix(directory.path().join("web"));
        let server = serve(endpoint.clone(), "hello").unwrap();
        assert_eq!(get(endpoint.connect().unwrap(), "here", "/").unwrap(), "hello");
        drop(server);
        assert!(endpoint.connect().is_err());
    }
}
