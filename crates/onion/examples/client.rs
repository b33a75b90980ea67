//! Fetches a page through the public Tor network, from an onion site or through an exit. Run it with
//! `cargo run -p tearless-onion --example client -- HOST`.

use anyhow::Context;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tearless_onion::{Config, IsolationToken, Tor};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let host = std::env::args().nth(1).context("give a host")?;
    let tor = Tor::new(Config::new("client-data"))?;
    let request = Request::get("/").header("Host", &host).body(String::new())?;
    // A site must not be able to send commands to the terminal.
    println!("{:?}", fetch(&tor, &host, request).await?.body());
    Ok(())
}

/// Sends `request` to port 80 of `host`, on a circuit that no other request shares.
pub async fn fetch(
    tor: &Tor,
    host: &str,
    request: Request<String>,
) -> anyhow::Result<Response<String>> {
    let stream = tor.connect(host, 80, IsolationToken::new()).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, 1 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok(Response::from_parts(head, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
}
