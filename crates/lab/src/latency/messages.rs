//! Open connections: message transfer (section 4.3 of the paper) and durability (section 4.4).

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use humantime::format_duration;
use tearless_channel::Stream;
use tokio::time::{Instant, sleep, timeout};

use super::testbed::Testbed;
use super::{MINUTE, Setup};
use crate::report::{Sample, Section, Series};

const MESSAGES: u32 = 10;
/// In the paper's four hours, a message goes each minute and a new test starts every five.
const MESSAGES_PER_HOLD: u32 = 240;
const STARTS_PER_HOLD: u32 = 48;

/// How long a message took to reach the backend, and its answer to come back.
#[derive(Clone, Copy, Default)]
pub(super) struct Exchange {
    request: Duration,
    response: Duration,
}

/// Sends a message, and waits up to `limit` for the answer.
pub(super) async fn exchange(
    testbed: &Testbed,
    stream: &Stream,
    limit: Duration,
) -> Result<Exchange, String> {
    let sent = Instant::now();
    let mut answer = [0; 8];
    let mut filled = 0;
    let talk = async {
        stream.write_all(b"?").await?;
        while filled < answer.len()
            && let length @ 1.. = stream.read(&mut answer[filled..]).await?
        {
            filled += length;
        }
        Ok::<_, tearless_channel::Error>(())
    };
    let talked = timeout(limit, talk).await.map_err(|_| "no response in time")?;
    talked.map_err(|error| error.to_string())?;
    if filled < answer.len() {
        return Err("the stream ended".into());
    }
    let arrived = testbed.epoch + Duration::from_nanos(u64::from_be_bytes(answer));
    Ok(Exchange { request: arrived - sent, response: arrived.elapsed() })
}

pub(super) async fn transfer(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let interval = if setup.is_virtual { MINUTE } else { Duration::from_millis(50) };
    let take = async || {
        let (server, client) = testbed.pair(setup).await?;
        let means = async {
            let stream = client.connect(&server.service).await?;
            let _stall = testbed.stall(setup, &[&client.network, &server.network]);
            let mut sums = Exchange::default();
            for _ in 0..MESSAGES {
                let took = exchange(testbed, &stream, setup.timeout).await?;
                sums.request += took.request;
                sums.response += took.response;
                sleep(interval).await;
            }
            Ok::<_, String>(Exchange {
                request: sums.request / MESSAGES,
                response: sums.response / MESSAGES,
            })
        };
        Ok(means.await)
    };
    let samples = setup.sample(take).await?;
    let series = |name, way: fn(Exchange) -> Duration| {
        Series::new(name, samples.iter().map(|means| means.clone().map(way)))
    };
    Ok(Section {
        title: "Message transfer".into(),
        note: format!(
            "Each sample is the mean of {MESSAGES} messages between a new client and a new service."
        ),
        series: vec![
            series("Mean request time", |means| means.request),
            series("Mean response time", |means| means.response),
        ],
        ..Section::default()
    })
}

pub(super) async fn durability(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let server = testbed.running_service(setup).await?;
    let interval = setup.hold / MESSAGES_PER_HOLD;
    let _failures = testbed.fail_relays(setup.lifetime(), interval);
    let service = &server.service;
    let take = |number| async move {
        sleep(setup.hold / STARTS_PER_HOLD * number).await;
        let client = testbed.client(setup).await?;
        anyhow::Ok(match client.connect(service).await {
            Ok(stream) => Ok(lifetime(testbed, &stream, interval, setup).await),
            Err(reason) => Err(reason),
        })
    };
    let lives: Vec<Sample> = try_join_all((0..setup.samples as u32).map(take)).await?;
    let lasted = lives.iter().filter(|life| **life == Ok(setup.hold)).count();
    Ok(Section {
        title: "Connection durability".into(),
        note: format!(
            "{lasted} of {} connections lasted the whole {}. Each relay failed once in {}, on average.",
            lives.iter().flatten().count(),
            format_duration(setup.hold),
            format_duration(setup.lifetime()),
        ),
        series: vec![Series::new("Connection duration", lives)],
        ..Section::default()
    })
}

/// How long `stream` works, up to the time that it is to be held.
async fn lifetime(
    testbed: &Testbed,
    stream: &Stream,
    interval: Duration,
    setup: &Setup,
) -> Duration {
    let opened = Instant::now();
    let until_broken = async {
        // Between messages nothing is due, so a read returns only if the connection breaks.
        while exchange(testbed, stream, setup.timeout).await.is_ok()
            && timeout(interval, stream.read(&mut [0])).await.is_err()
        {}
        opened.elapsed()
    };
    timeout(setup.hold, until_broken).await.unwrap_or(setup.hold)
}
