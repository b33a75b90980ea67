//! The dashboard and the alert rules in `packaging/monitoring/`, under Debian's Prometheus.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tearless_lab::{Endpoint, Ports, StoreServer, onion_address, web};

use super::{Running, curl, debian};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::unpacked;
use crate::harness::{Observer, Scene, TEARLESS, eventually, fetch, host, on_a_new_circuit};

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../packaging/monitoring").join(name)
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
}

#[test]
fn each_alert_fires_for_a_lasting_fault_and_not_for_a_brief_one() {
    let promtool = || Command::new(unpacked("bin/promtool"));
    succeed(promtool().args(["check", "rules", "--lint-fatal"]).arg(shipped("alerts.yml")));
    succeed(promtool().args(["test", "rules"]).arg(shipped("alerts.test.yml")));
    let [rules, tests] =
        ["alerts.yml", "alerts.test.yml"].map(|name| fs::read_to_string(shipped(name)).unwrap());
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {alert}\n")), "{alert} has no test");
    }
}

struct Prometheus {
    port: u16,
    _process: Running,
}

impl Prometheus {
    fn start(scene: &Scene, port: u16, target: &Endpoint) -> Self {
        let config = json!({
            "global": { "scrape_interval": "2s", "evaluation_interval": "2s" },
            "rule_files": [shipped("alerts.yml")],
            "scrape_configs": [
                { "job_name": "tearless", "static_configs": [{ "targets": [target.to_string()] }] },
            ],
        });
        fs::write(scene.path("prometheus.yml"), config.to_string()).unwrap();
        let mut command = debian(scene, "prometheus");
        command.current_dir(scene.path(""));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let process = Running::start(scene, "prometheus", &mut command);
        process.wait_for(|log| log.find("Server is ready"));
        Self { port, _process: process }
    }

    fn ask(&self, path: &str, parameter: &str) -> Value {
        let mut curl = curl(&format!("http://127.0.0.1:{}/api/v1/{path}", self.port));
        let output = curl.args(["--get", "--data-urlencode", parameter]).output().unwrap();
        assert!(output.status.success(), "{parameter}: {output:?}");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["data"].take()
    }

    /// The values that `query` has now. A quotient of two zeros is none.
    fn values(&self, query: &str) -> Vec<f64> {
        let answer = self.ask("query", &format!("query={query}"));
        let samples = answer["result"].as_array().unwrap().iter();
        let values = samples.map(|sample| sample["value"][1].as_str().unwrap().parse::<f64>());
        values.map(Result::unwrap).filter(|value| !value.is_nan()).collect()
    }

    fn alert_rules(&self) -> Vec<Value> {
        self.ask("rules", "type=alert")["groups"][0]["rules"].as_array().unwrap().clone()
    }
}

/// Every query of the dashboard, as Grafana sends it when all services and machines are chosen.
fn dashboard_queries() -> Vec<String> {
    let text = fs::read_to_string(shipped("dashboard.json")).unwrap();
    let text = text.replace("$onion", ".*").replace("$instance", ".*");
    let dashboard: Value = serde_json::from_str(&text.replace("$__rate_interval", "10m")).unwrap();
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|it| it["type"] != "row") {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap();
            // A legend's labels must be there too.
            let legend = target["legendFormat"].as_str().unwrap().split("{{").skip(1);
            let labels = legend.map(|rest| rest.split_once("}}").unwrap().0);
            queries.extend(labels.map(|label| with_label(query, label)));
            queries.push(query.to_owned());
        }
    }
    for variable in dashboard["templating"]["list"].as_array().unwrap() {
        if variable["type"] == "query" {
            let call = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
            let (query, label) = call.strip_suffix(')').unwrap().rsplit_once(", ").unwrap();
            queries.push(with_label(query, label));
        }
    }
    queries
}

/// Those series of `query` that have `label`.
fn with_label(query: &str, label: &str) -> String {
    format!("({query}) unless on ({label}) vector(0)")
}

#[test]
fn every_query_has_data_when_prometheus_scrapes_a_flooded_service() {
    let scene = Scene::shared();
    let ports = Ports::anywhere(2).unwrap();
    let metrics = Endpoint::Tcp(ports.first());
    let site = web::serve(Endpoint::Tcp(0), "flooded").unwrap();
    let mut lines = host(&scene.path("keys"), &[(80, site.endpoint())]);
    // At one rendezvous a second, a handful of requests is a flood.
    let options = ["OnionPass pow", "PoWQueueRate 1", "PoWQueueBurst 1"];
    lines.extend(options.map(|option| format!("HiddenService{option}")));

    // Some series exist only for a service that is delegated, or in a cluster.
    let store = StoreServer::start().unwrap();
    for arguments in ["key new offline", "key delegate offline online --days 2"] {
        succeed(Command::new(TEARLESS).args(arguments.split(' ')).current_dir(scene.path("")));
    }
    lines.extend(host(&scene.path("online"), &[(80, site.endpoint())]));
    lines.push(format!("HiddenServiceCluster {}", store.socket_url()));
    lines.push(format!("MetricsPort {metrics}"));
    let service = scene.daemon(Ours, "service", &lines);
    let address = onion_address(&scene.path("keys")).unwrap();
    let prometheus = Prometheus::start(&scene, ports.first() + 1, &metrics);

    // A rate needs a sample from before the visit.
    eventually(|| !prometheus.values("tearless_hs_visits_total").is_empty());
    let visitor = scene.daemon(Stock, "visitor", &[]);
    assert_eq!(fetch(&on_a_new_circuit(&visitor.socks()), &address, 80), "flooded");

    // Without `bool`, a rule has data only while its fault lasts.
    let rules = prometheus.alert_rules();
    let queries = rules.iter().map(|rule| rule["query"].as_str().unwrap());
    let mut queries: Vec<_> = queries
        .map(|query| query.replace(" == ", " == bool ").replace(" > ", " > bool "))
        .collect();
    queries.extend(dashboard_queries());
    let flood_alert =
        format!("ALERTS{{alertname='OnionServiceFlooded', onion='{}'}}", &address[..56]);
    queries.extend([flood_alert, "tor_hs_pow_suggested_effort > 0".into()]);

    let observer = Observer::join(&scene);
    eventually(|| {
        for (circuit, request) in observer.plain_requests(&address, 20) {
            observer.introduce(&circuit, request);
        }
        queries.retain(|query| prometheus.values(query).is_empty());
        eprintln!("no data yet for {queries:#?}");
        queries.is_empty() && service.log().contains("keys\" is degraded: it is ")
    });
    assert!(prometheus.alert_rules().iter().all(|rule| rule["health"] == "ok"));
    for query in ["tearless_hs_statee", &with_label("tearless_hs_state", "statee")] {
        assert!(prometheus.values(query).is_empty(), "a misspelt {query} has data");
    }
}
