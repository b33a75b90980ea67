//! stem, txtorcon, OnionShare, nyx, torsocks and curl, unchanged.

use std::fs;
use std::path::Path;
use std::process::Command;

use data_encoding::{BASE32_NOPAD, BASE64};
use rustix::process::Signal;
use tearless_lab::{Endpoint, onion_address, web};

use super::{Controller, Running, controlled, curl, debian, port_of};
use crate::harness::Implementation::Stock;
use crate::harness::{Scene, eventually, fetch, host};

fn script(scene: &Scene, name: &str) -> Command {
    let mut python = debian(scene, "debian-python3");
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/interop/controllers").join(name));
    python
}

/// What the command prints, once it succeeds.
fn printed(mut command: Command) -> Vec<u8> {
    let mut printed = Vec::new();
    eventually(|| {
        let output = command.output().unwrap();
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        printed = output.stdout;
        output.status.success()
    });
    printed
}

fn download(proxy: &Endpoint, url: &str) -> Vec<u8> {
    let mut curl = curl(url);
    curl.args(["--socks5-hostname", &proxy.to_string()]);
    printed(curl)
}

#[test]
fn stem_and_txtorcon_launch_us_and_host_a_service() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hosted").unwrap();
    let port = port_of(site.endpoint()).to_string();
    let mut stem = script(&scene, "stem_host.py");
    let stem = Running::start(&scene, "stem", stem.arg(scene.path("stem")).arg(&port));
    let mut txtorcon = script(&scene, "txtorcon_host.py");
    txtorcon.args([scene.path("bin/tor"), scene.path("txtorcon")]).arg(&port);
    let txtorcon = Running::start(&scene, "txtorcon", &mut txtorcon);

    let visitor = scene.daemon(Stock, "visitor", &[]);
    assert_eq!(fetch(&visitor.socks(), &stem.wait_for_address(), 80), "hosted");
    stem.finish("\n");
    assert_eq!(fetch(&visitor.socks(), &txtorcon.wait_for_address(), 80), "hosted");
}

#[test]
fn onionshare_launches_us_and_shares_a_private_file() {
    let scene = Scene::shared();
    let contents: Vec<u8> = (0..200_000).map(|_| rand::random()).collect();
    fs::write(scene.path("gift"), &contents).unwrap();
    let mut share = debian(&scene, "onionshare-cli");
    let share = Running::start(
        &scene,
        "onionshare",
        share.arg("--no-autostop-sharing").arg(scene.path("gift")),
    );
    let address = share.wait_for_address();
    let key =
        share.wait_for(|output| Some(output.split_once("Private key: ")?.1.get(..52)?.to_owned()));

    let (visitor, socket) = controlled(&scene, "visitor", &[]);
    assert!(visitor.socks().connect(&address, 80).is_err());
    let key = BASE64.encode(&BASE32_NOPAD.decode(key.as_bytes()).unwrap());
    Controller::connect(&socket)
        .ask(&format!("ONION_CLIENT_AUTH_ADD {} x25519:{key}", &address[..56]));
    assert!(download(visitor.socks().proxy(), &format!("http://{address}/download")) == contents);
    // It stops only once the visitor's circuit has closed.
    share.signal(Signal::INT);
    share.wait_for(|output| output.find("Waiting for 1 Tor rendezvous circuit"));
    drop(visitor);
    share.finish("");
}

#[test]
fn torsocks_and_curl_fetch_a_page_and_nyx_shows_the_traffic() {
    let scene = Scene::shared();
    let page = "a".repeat(1 << 20);
    let site = web::serve(Endpoint::Tcp(0), &page).unwrap();
    let keys = scene.path("keys");
    let _service = scene.daemon(Stock, "service", &host(&keys, &[(80, site.endpoint())]));
    let (client, socket) = controlled(&scene, "client", &["CookieAuthentication 1".into()]);
    let socks = client.socks();
    let url = format!("http://{}/", onion_address(&keys).unwrap());

    assert!(download(socks.proxy(), &url) == page.as_bytes());
    // curl itself refuses to look up an onion address, so torsocks wraps another program.
    let get =
        "import sys, urllib.request as r; sys.stdout.buffer.write(r.urlopen(sys.argv[1]).read())";
    let mut torsocks = debian(&scene, "torsocks");
    let python = debian(&scene, "debian-python3");
    torsocks.args(["--isolate", "--port", &port_of(socks.proxy()).to_string()]);
    torsocks.arg(python.get_program()).args(["-c", get, &url]);
    assert!(printed(torsocks) == page.as_bytes());

    let nyx = debian(&scene, "nyx");
    // It has a session of its own, and would spin if it outlived its terminal.
    let run = format!("setpriv --pdeathsig KILL {:?} --socket {socket:?}", nyx.get_program());
    let line = format!("stty rows 50 cols 160; exec {run}");
    let mut terminal = Command::new("script");
    terminal.args(["-qefc", &line, "/dev/null"]).env_clear().env("TERM", "xterm");
    terminal.envs(nyx.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let nyx = Running::start(&scene, "nyx", &mut terminal);
    let megabytes: f64 = nyx.wait_for(|screen| {
        let (_, total) = screen.split_once("total: ")?;
        total.split_once(" MB")?.0.parse().ok()
    });
    assert!((2.0..8.0).contains(&megabytes), "{megabytes}");
    nyx.wait_for(|screen| screen.find("Tor 0.4.9"));
    // It is not left to exit: stem deadlocks if a BW event arrives while it closes its connection.
    nyx.type_in("q");
    nyx.wait_for(|screen| screen.find("confirm"));
    assert!(!nyx.output().contains("Traceback"));
}
