//! Tests the examples `site` and `client` against each other, as you might test your own program: on
//! a network in memory, in virtual time. It opens no socket. Run it with
//! `cargo run -p tearless-onion --example in_memory`.

// Their `main` functions join the public network. They are private, so nothing here can call them.
#[allow(dead_code)]
#[path = "client.rs"]
mod client;
#[allow(dead_code)]
#[path = "site.rs"]
mod site;

use std::time::Duration;

use anyhow::{Context, ensure};
use hyper::{Request, StatusCode};
use tearless_lab::TestNetwork;
use tearless_onion::events::{EventKind, Events, PassEvent};
use tokio::time::{sleep, timeout};

/// On a paused clock, this passes as soon as nothing else is left to do.
const LONG_ENOUGH: Duration = Duration::from_secs(300);

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> anyhow::Result<()> {
    run().await
}

/// Fails unless a visitor gets passes for the right password, and none for a wrong one.
pub async fn run() -> anyhow::Result<()> {
    let network = TestNetwork::start().await?;
    let host = network.instance().await?;
    let mut events = host.events();
    let keys = tempfile::tempdir()?;
    let directory = keys.path().to_owned();
    tokio::spawn(async move { site::serve(host, &directory, "open sesame".into()).await });
    sleep(LONG_ENOUGH).await;
    let address = std::fs::read_to_string(keys.path().join("hostname"))?;
    let address = address.trim();

    let visitor = network.instance().await?;
    let page = client::fetch(&visitor, address, Request::get("/").body(String::new())?).await?;
    ensure!(page.body().starts_with("<form"), "the site shows no form");

    let log_in = async |password: &str| {
        let request =
            Request::post("/").header("Content-Type", "application/x-www-form-urlencoded");
        client::fetch(&visitor, address, request.body(format!("password={password}"))?).await
    };
    ensure!(log_in("open+barley").await?.status() == StatusCode::FORBIDDEN, "anyone can log in");
    ensure!(passes_issued(&mut events).await.is_none(), "a wrong password earned passes");

    let page = log_in("open+sesame").await?;
    let count = passes_issued(&mut events).await.context("a member got no passes")?;
    ensure!(count == 30, "a member got {count} passes");
    println!("{}", page.body());
    Ok(())
}

/// How many passes the next visitor collects, if one does.
async fn passes_issued(events: &mut Events) -> Option<u32> {
    let next_batch = async {
        loop {
            let kind = events.next().await.map(|event| event.kind);
            if let Ok(EventKind::Pass(_, PassEvent::Issued { count, .. })) = kind {
                return count;
            }
        }
    };
    timeout(LONG_ENOUGH, next_batch).await.ok()
}
