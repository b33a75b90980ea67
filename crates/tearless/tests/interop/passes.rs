//! Onion Pass through stock relays, as operators and visitors use it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Ipv6Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};
use tearless_lab::{Daemon, Endpoint, Ports, Socks, onion_address, web};
use tor_hscrypto::pk::HsId;

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{
    PATIENCE, Pair, Scene, TEARLESS, echo_server, eventually, fetch, host, on_a_new_circuit,
};

const BY_PASS: &str = "met a client with a pass";

fn lines(lines: &[&str]) -> Vec<String> {
    lines.iter().map(|line| line.to_string()).collect()
}

/// Runs `tearless pass` on the torrc of the daemon called `name`.
#[track_caller]
fn pass(scene: &Scene, name: &str, arguments: &[&str]) -> Result<String, String> {
    pass_with(&scene.path(name).join("torrc"), arguments)
}

fn pass_with(torrc: &Path, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(TEARLESS);
    command.arg("pass").args(arguments).args(["--defaults-torrc", "/dev/null", "-f"]);
    let output = command.arg(torrc).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn wallet(scene: &Scene) -> Value {
    serde_json::from_str(&pass(scene, "client", &["list", "--json"]).unwrap()).unwrap()
}

fn count(scene: &Scene) -> u64 {
    wallet(scene)[0]["count"].as_u64().unwrap_or(0)
}

#[test]
fn passes_are_earned_and_spent_once_whoever_is_killed() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let options =
        ["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 1", "Log info stdout"];
    let service_lines = [host(&keys, &[(80, site.endpoint())]), lines(&options)].concat();
    let start_client =
        || scene.daemon(Ours, "client", &lines(&["OnionPass always", "Log info stdout"]));
    let service = scene.daemon(Ours, "service", &service_lines);
    let client = start_client();
    let address = onion_address(&keys).unwrap();
    let visit = |client: &Daemon| {
        assert_eq!(fetch(&on_a_new_circuit(&client.socks()), &address, 80), "hello")
    };

    // The daemon is running, and needs no signal.
    assert!(pass(&scene, "client", &["keep", &address]).unwrap().starts_with("Keeping "));
    let kept = json!([{ "address": address, "count": 0, "expires": null, "kept_by": "command" }]);
    assert_eq!(wallet(&scene), kept);
    visit(&client);
    eventually(|| count(&scene) == 30);
    assert_eq!(wallet(&scene)[0]["address"], *address);
    assert!(wallet(&scene)[0]["expires"].as_str().unwrap().ends_with(":00:00Z"));
    let file = scene.path("client").join("data/tearless-wallet");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let before = fs::read(&file).unwrap();
    // On a slow machine an attempt with work can overtake the one with the pass.
    eventually(|| {
        visit(&client);
        service.log().contains(BY_PASS)
    });
    assert!(!client.log().contains(address.trim_end_matches(".onion")));

    // Both die without warning, and the wallet goes back to what it was.
    drop((service, client));
    assert!(count(&scene) < 30);
    fs::write(&file, before).unwrap();
    let service = scene.daemon(Ours, "service", &service_lines);
    // A stock client gets in as ever, and shows that the new descriptor is out.
    visit(&scene.daemon(Stock, "stock", &[]));
    visit(&start_client());
    assert!(count(&scene) < 30 && !service.log().contains(BY_PASS), "a spent pass was accepted");
    // The key has survived, so the passes that were never spent are good.
    eventually(|| {
        visit(&start_client());
        service.log().contains(BY_PASS)
    });

    assert!(pass(&scene, "client", &["forget"]).unwrap().starts_with("Erased "));
    assert!(wallet(&scene) == json!([]) && !file.exists());
}

#[test]
fn by_default_passes_work_under_one_isolation_and_nothing_on_disk_names_their_site() {
    let scene = Scene::shared();
    // The shortest life for a circuit, after which the same credentials need a new one.
    let client = ["OnionPass always", "MaxCircuitDirtiness 10", "Log info stdout"];
    let service =
        ["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 0", "Log info stdout"];
    let mut pair = Pair::start_with_both(&scene, (Ours, &client), (Ours, &service));
    let _stream = pair.open();
    pair.client.wait_for_log("Earned 30 passes", PATIENCE).unwrap();
    eventually(|| {
        thread::sleep(Duration::from_secs(11));
        pair.open().assert_carries(100);
        pair.service.log().contains(BY_PASS)
    });
    let identity: HsId = pair.address.parse().unwrap();
    let names: [&[u8]; 2] = [&pair.address.as_bytes()[..32], identity.as_ref()];
    for entry in fs::read_dir(scene.path("client").join("data")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = fs::read(&path).unwrap_or_default();
        assert!(!bytes.windows(32).any(|window| names.contains(&window)), "{path:?}");
    }
    assert_eq!(wallet(&scene), json!([]));
}

#[test]
fn a_site_can_be_kept_before_the_daemon_has_ever_run() {
    let home = tempfile::tempdir().unwrap();
    let torrc = home.path().join("torrc");
    let data = home.path().join("data");
    let address = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";
    let run = |line: &str, arguments: &[&str]| {
        fs::write(&torrc, format!("DataDirectory {}\n{line}", data.display())).unwrap();
        pass_with(&torrc, arguments)
    };
    assert!(run("", &["keep", "example.com"]).unwrap_err().contains("not an onion address"));
    assert!(run("OnionPassWallet memory", &["keep", address]).unwrap_err().contains("remove that"));
    assert!(run("User nobody", &["keep", address]).unwrap_err().contains("Start the daemon once"));
    assert!(!data.exists());

    run("", &["keep", address]).unwrap();
    assert_eq!(data.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let listed = run("", &["list"]).unwrap();
    assert!(listed.contains(address) && listed.ends_with("command\n"), "{listed}");
    let forgotten = run(&format!("OnionPassKeep {address}"), &["forget", address]).unwrap();
    assert!(forgotten.contains("The torrc has OnionPassKeep"));
    assert_eq!(data.read_dir().unwrap().count(), 0);
}

#[test]
fn a_stock_service_is_sent_nothing_new() {
    let scene = Scene::shared();
    let service = ["HiddenServicePoWDefensesEnabled 1", "ProtocolWarnings 1"];
    let client = ["OnionPass always", "Log info stdout"];
    let mut pair = Pair::start_with_both(&scene, (Ours, &client), (Stock, &service));
    let stream = pair.open();

    // Once the client has earned passes at a site that it visited later, it has had its chance to
    // ask the stock service for some.
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("issuer-keys");
    let issuing = lines(&["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 0"]);
    let _issuer =
        scene.daemon(Ours, "issuer", &[host(&keys, &[(80, site.endpoint())]), issuing].concat());
    let _open = pair.socks.connect_within(PATIENCE, &onion_address(&keys).unwrap(), 80).unwrap();
    pair.client.wait_for_log("Earned 30 passes", PATIENCE).unwrap();

    // A request would go behind the first data, and tor would have read it before the second.
    stream.assert_carries(100);
    stream.assert_carries(100);
    assert!(!pair.service.log().contains("unknown relay command"));
}

/// The example site, which ends on drop.
struct Site(Child);

impl Site {
    fn start(socket: &Path) -> (Self, Endpoint) {
        let program = Path::new(TEARLESS).with_file_name("examples/members_site");
        let mut command = Command::new(&program);
        command.arg("127.0.0.1:0").arg(socket);
        let child = command.env("MEMBERS_PASSWORD", "sesame").stdout(Stdio::piped()).spawn();
        let mut site = Self(child.expect("`cargo build --examples` makes the site"));
        let line = BufReader::new(site.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        (site, Endpoint::Tcp(line.rsplit(':').next().unwrap().parse().unwrap()))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The status of the answer.
fn log_in(socks: &Socks, address: &str, password: &str) -> String {
    let mut stream = socks.connect_within(PATIENCE, address, 80).unwrap();
    let form = format!("password={password}");
    write!(stream, "POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{form}", form.len()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer.split(' ').nth(1).unwrap().to_owned()
}

/// The service's number for the circuit that `socks` uses. Port 7 sends back the PROXY line, whose
/// source address ends in that number.
fn circuit_of(socks: &Socks, address: &str) -> u32 {
    let stream = socks.connect(address, 7).unwrap();
    let line = BufReader::new(stream).lines().next().unwrap().unwrap();
    line.split(' ').nth(2).unwrap().parse::<Ipv6Addr>().unwrap().to_bits() as u32
}

#[test]
fn a_site_grants_passes_at_login_and_again_under_a_new_key() {
    let scene = Scene::shared();
    let control = Ports::anywhere(1).unwrap();
    let keys = scene.path("keys");
    let sockets = tempfile::tempdir().unwrap();
    let [ours, neighbours] = ["ours", "neighbour"].map(|it| sockets.path().join(it).join("grant"));
    let (_site, endpoint) = Site::start(&ours);
    let echo = echo_server();
    let service = |keys: &Path, socket: &Path| {
        let socket = format!("HiddenServiceOnionPassSocket {}", socket.display());
        let options =
            ["HiddenServiceOnionPass application", "HiddenServiceExportCircuitID haproxy", &socket];
        [host(keys, &[(80, &endpoint), (7, echo.endpoint())]), lines(&options)].concat()
    };
    let options = [
        service(&scene.path("neighbour"), &neighbours),
        service(&keys, &ours),
        lines(&[&format!("ControlPort {}", control.first()), "CookieAuthentication 1"]),
    ];
    let _service = scene.daemon(Ours, "service", &options.concat());
    assert_eq!(ours.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let address = onion_address(&keys).unwrap();
    // Its batch size is not what it gets, and it spends nothing while the service is calm.
    let keep = format!("OnionPassKeep {address}");
    let client = scene.daemon(Ours, "client", &lines(&["OnionPassBatch 50", &keep]));

    assert_eq!(log_in(&client.socks(), &address, "wrong"), "403");
    // Had that earned any passes, the counts below would be higher, and the allowance lower.
    let circuit = circuit_of(&client.socks(), &address);
    let at = |socket: &Path, circuit: u32| {
        let socket = format!("--socket={}", socket.display());
        pass_with(Path::new("/nonexistent"), &["grant", &circuit.to_string(), "2", &socket])
    };
    at(&ours, circuit).unwrap();
    eventually(|| count(&scene) == 2);
    assert!(at(&neighbours, circuit).unwrap_err().contains("No visitor has that circuit"));

    // For a user who cannot reach the daemon's own socket, the torrc leads to the right granting
    // socket, and without those to the control port.
    let grant =
        |circuit: u32, count| pass(&scene, "service", &["grant", &circuit.to_string(), count]);
    let torrc = fs::read_to_string(scene.path("service").join("torrc")).unwrap();
    let cookie = scene.path("service/data/control_auth_cookie");
    let torrc =
        format!("{torrc}\nDataDirectory /nonexistent\nCookieAuthFile {}\n", cookie.display());
    for (number, left_out) in [(3, "ControlPort"), (4, "HiddenServiceOnionPassSocket")] {
        let partial = scene.path("partial-torrc");
        fs::write(&partial, torrc.replace(left_out, "#")).unwrap();
        pass_with(&partial, &["grant", &circuit.to_string(), "1"]).unwrap();
        eventually(|| count(&scene) == number);
    }
    assert!(grant(circuit, "97").unwrap_err().contains("allows that circuit 96 more"));
    assert!(grant(u32::MAX, "1").unwrap_err().contains("No visitor has that circuit"));
    assert_eq!(log_in(&client.socks(), &address, "sesame"), "200");
    eventually(|| count(&scene) == 34);
    assert!(grant(circuit, "1").unwrap().starts_with("Granted 1 pass to"));

    let stock = scene.daemon(Stock, "stock", &[]);
    assert_eq!(log_in(&stock.socks(), &address, "sesame"), "200");
    let circuit = circuit_of(&stock.socks(), &address);
    for said in [grant(circuit, "30"), at(&ours, circuit)] {
        assert!(said.unwrap().contains("cannot take passes"));
    }

    pass(&scene, "service", &["rotate", &address]).unwrap();
    drop(client);
    // A restart fetches the descriptor anew. Passes under the old key stay.
    eventually(|| {
        let client = scene.daemon(Ours, "client", &lines(&[&keep]));
        assert_eq!(log_in(&client.socks(), &address, "sesame"), "200");
        (0..45).any(|_| {
            thread::sleep(Duration::from_secs(1));
            count(&scene) > 50
        })
    });
}
