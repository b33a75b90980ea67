//! A service stays reachable while time periods and shared random values change. So does a
//! cluster whose machines have only a delegation.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Endpoint, NetworkConfig, StoreServer, onion_address, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Scene, TEARLESS, eventually, fetch, host};

const VOTE_INTERVAL: Duration = Duration::from_secs(20);
const VISIT_INTERVAL: Duration = Duration::from_secs(90);

/// Runs `tearless` in the scene's directory, and returns what it printed.
fn run(scene: &Scene, arguments: &str) -> String {
    let mut command = Command::new(TEARLESS);
    let output = command.args(arguments.split(' ')).current_dir(scene.path("")).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Each changes every eight minutes, and the two are four minutes apart.
#[test]
fn our_service_is_reachable_across_a_period_and_a_shared_random_change() {
    let vote_interval = VOTE_INTERVAL.as_secs().try_into().unwrap();
    let scene = Scene::private(&NetworkConfig { vote_interval, ..NetworkConfig::default() });
    let site = web::serve(Endpoint::Tcp(0), "still here").unwrap();
    let keys = scene.path("keys");
    let _service = scene.daemon(Ours, "service", &host(&keys, &[(80, site.endpoint())]));
    let address = onion_address(&keys).unwrap();
    let store = StoreServer::start().unwrap();
    run(&scene, "key new offline");
    let _machines = ["east", "west"].map(|name| {
        run(&scene, &format!("key delegate offline {name}-keys --days 1 --period-minutes 8"));
        let mut lines = host(&scene.path(&format!("{name}-keys")), &[(80, site.endpoint())]);
        lines.push(format!("HiddenServiceCluster {}", store.url()));
        scene.daemon(Ours, name, &lines)
    });
    let delegated = onion_address(&scene.path("offline")).unwrap();
    let regular = scene.daemon(Ours, "regular", &["Log info stdout".into()]);

    let mut visits = 0;
    let mut visit = || {
        visits += 1;
        // New clients have no descriptor, so they must find it where their consensus says.
        for implementation in [Stock, Ours] {
            let name = format!("visitor-{visits}-{implementation:?}");
            let newcomer = scene.daemon(implementation, &name, &[]);
            assert_eq!(fetch(&newcomer.socks(), &address, 80), "still here", "{name}");
            assert_eq!(fetch(&newcomer.socks(), &delegated, 80), "still here", "{name}");
        }
        let new_circuit = regular.socks().with_credentials("visit", &visits.to_string());
        assert_eq!(fetch(&new_circuit, &address, 80), "still here");
        Instant::now()
    };
    let epoch = || {
        let consensus = scene.network.consensus().unwrap();
        let random = consensus.values("shared-rand-current-value").next().unwrap().to_owned();
        (consensus.time_period().unwrap(), random)
    };

    let mut last_visit = visit();
    let (first_period, first_random) = epoch();
    let deadline = Instant::now() + 24 * VOTE_INTERVAL + PATIENCE;
    loop {
        let (period, random) = epoch();
        if period > first_period && random != first_random {
            break;
        }
        assert!(Instant::now() < deadline, "the network has stopped rotating");
        if last_visit.elapsed() > VISIT_INTERVAL {
            last_visit = visit();
        }
        thread::sleep(Duration::from_secs(1));
    }

    // At once, while the service may still be on the old consensus, and again when that has
    // expired for everyone.
    let expired = Instant::now() + 2 * VOTE_INTERVAL;
    visit();
    thread::sleep(expired.saturating_duration_since(Instant::now()));
    visit();

    // The machines seal their records under the new period's key, and still read each other's.
    eventually(|| {
        let report = run(&scene, "status --json --data-directory east/data");
        let report: serde_json::Value = report.parse().unwrap_or_default();
        let members = report["services"][0]["cluster"]["members"].as_array().into_iter().flatten();
        members.filter(|member| member["health"] == "serving").count() == 2
    });

    let log = regular.log();
    assert!(log.contains("consensus diff; it applies: true") && !log.contains("it applies: false"));
}
