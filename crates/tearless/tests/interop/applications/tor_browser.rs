//! Tor Browser, by its command line and the commands that it sends (`TorProcess.sys.mjs`,
//! `TorProvider.sys.mjs` and `TorControlPort.sys.mjs` in its source).

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};

use data_encoding::{BASE32_NOPAD, BASE64, BASE64_NOPAD, HEXLOWER, HEXUPPER};
use openssl::pkey::PKey;
use tearless_lab::{Endpoint, Ports, Socks, SocksError, web};
use tearless_torrc::HashedPassword;

use super::{daemon, executable, path_in, publish, scene_for};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Controller, Running, Scene, StockBridge, eventually, fetch, unpacked};

/// Of the programs named here, only the first exists.
const DEFAULTS: &str = "\
AvoidDiskWrites 1
Log notice stdout
CookieAuthentication 1
DormantCanceledByStartup 1
ClientTransportPlugin meek_lite,obfs2,obfs3,obfs4,scramblesuit,webtunnel exec ./lyrebird
ClientTransportPlugin snowflake exec ./snowflake-client
ClientTransportPlugin conjure exec ./conjure-client -registerURL https://registration.invalid/api
";
/// The browser sends all its settings every time, and those that are unused without a value.
const NO_PROXY: &str = "Socks4Proxy Socks5Proxy Socks5ProxyUsername Socks5ProxyPassword HTTPSProxy \
    HTTPSProxyAuthenticator ReachableAddresses";
const PAGE: &str = "a page";
const MISSING_KEY: u8 = 0xf4;
const WRONG_KEY: u8 = 0xf5;

struct Browser {
    controller: Controller,
    socks: Socks,
    tor: Running,
    _ports: Ports,
}

/// What the circuit display has for a page.
struct Circuit {
    id: String,
    relays: Vec<String>,
}

/// Lays out the browser's files, with all of loopback in Sweden.
fn install(scene: &Scene) {
    DirBuilder::new().recursive(true).mode(0o700).create(scene.path("Tor/onion-auth")).unwrap();
    fs::write(scene.path("Tor/torrc"), "").unwrap();
    fs::write(scene.path("Tor/geoip"), "2130706432,2147483647,SE\n").unwrap();
    fs::write(scene.path("Tor/geoip6"), "::1,::1,SE\n").unwrap();
    symlink(unpacked("files/usr/bin/obfs4proxy"), scene.path("lyrebird")).unwrap();
}

impl Browser {
    fn launch(scene: &Scene, implementation: Implementation) -> Self {
        let ports = Ports::anywhere(2).unwrap();
        let control = Endpoint::Tcp(ports.first());
        let socks = Endpoint::Tcp(ports.first() + 1);
        let password: [u8; 16] = rand::random();
        let (mut command, network) = executable(scene, implementation);
        fs::write(scene.path("Tor/torrc-defaults"), network + DEFAULTS).unwrap();
        for (option, file) in [
            ("-f", "Tor/torrc"),
            ("DataDirectory", "Tor"),
            ("ClientOnionAuthDir", "Tor/onion-auth"),
            ("--defaults-torrc", "Tor/torrc-defaults"),
            ("GeoIPFile", "Tor/geoip"),
            ("GeoIPv6File", "Tor/geoip6"),
        ] {
            command.arg(option).arg(scene.path(file));
        }
        let flags = "ExtendedErrors IPv6Traffic PreferIPv6 KeepAliveIsolateSOCKSAuth";
        command.args(["+__ControlPort", &control.to_string()]);
        command.args(["HashedControlPassword", &HashedPassword::new(&password).to_string()]);
        command.args(["+__SocksPort", &format!("{socks} {flags}")]);
        command.args(["__OwningControllerProcess", &std::process::id().to_string()]);
        command.args(["DisableNetwork", "1"]).current_dir(scene.path(""));
        let tor = Running::start(scene, "tor", &mut command);
        eventually(|| tor.succeeded().is_some() || control.connect().is_ok());

        let controller = Controller::unauthenticated(&control);
        let mut browser = Self { controller, socks: Socks::new(socks), tor, _ports: ports };
        browser.send(&format!("AUTHENTICATE {}", HEXLOWER.encode(&password)));
        browser.send("TAKEOWNERSHIP");
        browser.send("RESETCONF __OwningControllerProcess");
        let phase = browser.controller.field("GETINFO status/bootstrap-phase", "phase");
        assert!(phase.starts_with("NOTICE BOOTSTRAP PROGRESS=0 "), "{phase}");
        browser.send("SETEVENTS CIRC STREAM STATUS_CLIENT NOTICE WARN ERR");
        browser.controller.ask("GETINFO circuit-status");
        browser
    }

    /// The browser takes any other reply for a failure.
    #[track_caller]
    fn send(&mut self, command: &str) {
        assert_eq!(self.controller.reply_to(command), "250 OK\n", "{command}");
    }

    fn set_bridge(&mut self, line: Option<&str>) {
        let bridges = line.map_or("0 Bridge".into(), |line| format!("1 Bridge=\"{line}\""));
        self.send(&format!("SETCONF UseBridges={bridges} {NO_PROXY}"));
    }

    /// Loads the page, under the password that the browser has for its site. By the time that the
    /// stream is sent, the browser must have been told the circuit's whole path.
    fn visit(&mut self, address: &str, password: &str) -> Circuit {
        let username = format!("{address}:0");
        assert_eq!(fetch(&self.socks.with_credentials(&username, password), address, 80), PAGE);
        let success = self.controller.event(&["650 STREAM ", " SUCCEEDED ", address]);
        let words: Vec<_> = success.split(' ').collect();
        let (stream, id) = (words[2], words[4].to_owned());

        let events = &self.controller.events;
        let sent = format!("650 STREAM {stream} SENTCONNECT {id} ");
        let position = events.iter().position(|event| event.starts_with(&sent)).expect(&sent);
        let credentials = format!("SOCKS_USERNAME=\"{username}\" SOCKS_PASSWORD=\"{password}\"");
        assert!(events[position].contains(&credentials), "{}", events[position]);
        let built = format!("650 CIRC {id} BUILT ");
        let told = events[..position].iter().rfind(|event| event.starts_with(&built));
        let relays = path_in(told.expect(&built));

        let status = self.controller.ask("GETINFO circuit-status");
        let line = status.lines().find(|line| line.starts_with(&format!("{id} BUILT ")));
        assert!(relays.len() >= 3 && relays == path_in(line.expect(&status)), "{status}");
        Circuit { id, relays }
    }

    /// The fields of the `r` line in the value of `key`.
    fn router_status(&mut self, key: &str) -> Vec<String> {
        let reply = self.controller.ask(&format!("GETINFO {key}"));
        let line = reply.lines().find_map(|line| line.strip_prefix("r ")).expect(&reply);
        let fields: Vec<_> = line.split(' ').map(String::from).collect();
        assert_eq!(fields.len(), 8, "{reply}");
        fields
    }

    fn country_of(&mut self, fingerprint: &str) -> String {
        let address = self.router_status(&format!("ns/id/{fingerprint}")).remove(5);
        self.controller.field(&format!("GETINFO ip-to-country/{address}"), &address)
    }

    /// Waits out a descriptor that is not published yet, but never a success.
    #[track_caller]
    fn assert_refused(&self, address: &str, code: u8) {
        let socks = self.socks.with_credentials(&format!("{address}:0"), "first");
        eventually(|| match socks.connect(address, 80) {
            Err(SocksError::Refused(given)) => given == code,
            other => panic!("expected a refusal, not {other:?}"),
        });
    }

    /// The browser only closes its connection.
    fn quit(self) {
        let Self { controller, tor, .. } = self;
        drop(controller);
        eventually(|| tor.succeeded().is_some());
        assert_eq!(tor.succeeded(), Some(true));
    }
}

/// A private key as the browser sends it, and its public key as ADD_ONION takes it.
fn client_key() -> (String, String) {
    let key = PKey::generate_x25519().unwrap();
    let private = BASE64.encode(&key.raw_private_key().unwrap());
    (private, BASE32_NOPAD.encode(&key.raw_public_key().unwrap()))
}

#[test]
fn tor_browser_connects_through_a_bridge_shows_and_changes_circuits_and_keeps_a_key() {
    run_on(Ours);
}

pub fn run_on(implementation: Implementation) {
    let scene = scene_for(implementation);
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let (_service, mut host) = daemon(&scene, Stock, "service", &[]);
    let public = publish(&mut host, site.endpoint(), "");
    let (key, public_key) = client_key();
    let private =
        publish(&mut host, site.endpoint(), &format!("Flags=V3Auth ClientAuthV3={public_key}"));
    let bridge = StockBridge::start(&scene, "bridge");

    install(&scene);
    let mut browser = Browser::launch(&scene, implementation);
    browser.set_bridge(None);
    assert_eq!(browser.controller.ask("GETCONF BRIDGE"), "250 Bridge\n");
    a_dead_bridge_fails_the_bootstrap(&mut browser);
    connect_through(&mut browser, &bridge);
    let circuit = browser.visit(&public, "first");
    the_display_names_every_hop(&mut browser, &circuit, &bridge);

    assert_eq!(browser.visit(&public, "first").id, circuit.id);
    let new_circuit = browser.visit(&public, "second");
    assert_ne!(new_circuit.id, circuit.id);
    browser.send("SIGNAL NEWNYM");
    assert_ne!(browser.visit(&public, "second").id, new_circuit.id);

    let id = private.trim_end_matches(".onion");
    browser.assert_refused(&private, MISSING_KEY);
    browser.send(&format!("onion_client_auth_add {id} x25519:{}", client_key().0));
    browser.assert_refused(&private, WRONG_KEY);
    let add = format!("onion_client_auth_add {id} x25519:{key} Flags=Permanent");
    let reply = browser.controller.reply_to(&add);
    assert!(["251 ", "252 "].contains(&&reply[..4]), "{reply}");
    browser.visit(&private, "first");
    browser.quit();

    // The next start finds the saved bridge and key, and none of the last one's secrets or ports.
    let saved = fs::read_to_string(scene.path("Tor/torrc")).unwrap();
    assert!(!["Password", "ControlPort", "SocksPort"].iter().any(|it| saved.contains(it)));
    let mut browser = Browser::launch(&scene, implementation);
    assert!(browser.controller.ask("GETCONF BRIDGE").starts_with("250 Bridge=obfs4 "));
    let keys = browser.controller.ask("onion_client_auth_view");
    assert!(keys.contains(&format!("250-CLIENT {id} x25519:{key} Flags=Permanent")), "{keys}");
    browser.set_bridge(None);
    browser.send("SETCONF DisableNetwork=0");
    let direct = browser.visit(&private, "first");
    assert_eq!(browser.country_of(&direct.relays[0]), "se");
    browser.send(&format!("onion_client_auth_remove {id}"));
    assert_eq!(fs::read_dir(scene.path("Tor/onion-auth")).unwrap().count(), 0);
    browser.quit();
}

/// The browser then offers other ways to connect.
fn a_dead_bridge_fails_the_bootstrap(browser: &mut Browser) {
    let unused = Ports::anywhere(1).unwrap();
    browser.set_bridge(Some(&format!("127.0.0.1:{} {}", unused.first(), "AB".repeat(20))));
    browser.send("SETCONF DisableNetwork=0");
    let problem = ["650 STATUS_CLIENT WARN BOOTSTRAP ", " RECOMMENDATION=warn"];
    let warning = browser.controller.event(&problem);
    for field in [" TAG=", " SUMMARY=\"", " WARNING=\"", " REASON=CONNECTREFUSED"] {
        assert!(warning.contains(field), "{warning}");
    }
    browser.send("SETCONF DisableNetwork=1");
}

/// The line has no fingerprint, so the display has to ask for that.
fn connect_through(browser: &mut Browser, bridge: &StockBridge) {
    let line = bridge.obfs4_line().replace(&format!(" {}", bridge.fingerprint()), "");
    browser.set_bridge(Some(&line));
    browser.send("SETCONF DisableNetwork=0");
    browser.controller.event(&["650 STATUS_CLIENT NOTICE BOOTSTRAP PROGRESS=100 TAG=done"]);
    browser.send("SAVECONF");
}

fn the_display_names_every_hop(browser: &mut Browser, circuit: &Circuit, bridge: &StockBridge) {
    assert_eq!(circuit.relays[0], bridge.fingerprint());
    let configured = browser.controller.field("GETCONF BRIDGE", "Bridge");
    let status = browser.router_status("ns/purpose/bridge");
    assert_eq!(configured.split(' ').nth(1).unwrap(), format!("{}:{}", status[5], status[6]));
    let identity = BASE64_NOPAD.decode(status[1].as_bytes()).unwrap();
    assert_eq!(HEXUPPER.encode(&identity), bridge.fingerprint());
    for relay in &circuit.relays[1..] {
        assert_eq!(browser.country_of(relay), "se");
    }
}
