//! Visits to a service that is not there yet, or not there again: the wait that operators notice.

use std::time::Duration;

use anyhow::Result;
use tearless_service::Service;
use tokio::time::{sleep, timeout};

use super::testbed::{TestClient, Testbed};
use super::{Setup, messages};
use crate::report::{Sample, Section, Series};

pub(super) const REPLY: &str = "Start to first reply";
/// The pause between a refusal and the next request.
const RETRY: Duration = Duration::from_secs(1);
/// Long enough for a client to have asked every directory in vain.
const HEAD_START: Duration = Duration::from_secs(15);

pub(super) async fn restart(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let take = async || {
        let (server, client) = testbed.pair(setup).await?;
        if let Err(reason) = client.connect(&server.service).await {
            return Ok(Err(format!("before the restart: {reason}")));
        }
        let _stall = testbed.stall(setup, &[&client.network, &server.network]);
        let mut server = testbed.service(setup, Some(server.kill(setup).await?))?;
        let started = server.start();
        let replied =
            timeout(setup.timeout, retry_until_reply(testbed, &client, &server.service, setup))
                .await;
        Ok(replied.map(|()| started.elapsed()).map_err(late))
    };
    let note = "The service is killed and started again. A client that holds its old descriptor asks \
                at once, and again when it is refused.";
    Ok(section("Restart", note, setup.sample(take).await?))
}

pub(super) async fn early_visit(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let take = async || {
        let mut server = testbed.service(setup, None)?;
        let client = testbed.client(setup).await?;
        let service = server.service.clone();
        let visit = timeout(
            HEAD_START + setup.timeout,
            retry_until_reply(testbed, &client, &service, setup),
        );
        let start = async {
            sleep(HEAD_START).await;
            (testbed.stall(setup, &[&client.network]), server.start())
        };
        let (replied, (_stall, started)) = tokio::join!(visit, start);
        Ok(replied.map(|()| started.elapsed()).map_err(late))
    };
    let note = format!(
        "A client begins to ask {HEAD_START:?} before a new service starts, and asks again when it \
         is refused."
    );
    Ok(section("Early visit", &note, setup.sample(take).await?))
}

/// Returns once the service has replied.
async fn retry_until_reply(
    testbed: &Testbed,
    client: &TestClient,
    service: &Service,
    setup: &Setup,
) {
    loop {
        if let Ok(stream) = client.connect(service).await
            && messages::exchange(testbed, &stream, setup.timeout).await.is_ok()
        {
            return;
        }
        sleep(RETRY).await;
    }
}

fn late(_: tokio::time::error::Elapsed) -> String {
    "no reply in time".into()
}

fn section(title: &str, note: &str, samples: Vec<Sample>) -> Section {
    let series = vec![Series::new(REPLY, samples)];
    Section { title: title.into(), note: note.into(), series, ..Section::default() }
}
