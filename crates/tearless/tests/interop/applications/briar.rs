//! Briar, by the torrc and the commands of its onionwrapper library (`AbstractTorWrapper.java`).

use std::fs;

use data_encoding::HEXUPPER;
use tearless_lab::{Endpoint, Ports, Socks, web};

use super::{daemon, executable, publish, scene_for};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Controller, Running, StockBridge, eventually, fetch, unpacked};

/// What the wrapper concludes from events.
struct Wrapper {
    controller: Controller,
    is_bootstrapped: bool,
    has_circuit: bool,
    links: usize,
}

impl Wrapper {
    /// Follows events until `is_reached` holds.
    #[track_caller]
    fn wait_until(&mut self, is_reached: fn(&Self) -> bool) {
        eventually(|| {
            // The reply comes after the events that are on their way.
            self.controller.ask("GETINFO version");
            for event in std::mem::take(&mut self.controller.events) {
                self.follow(&event);
            }
            is_reached(self)
        });
    }

    fn follow(&mut self, event: &str) {
        match event.split_whitespace().skip(1).collect::<Vec<_>>()[..] {
            ["ORCONN", _, "CONNECTED", ..] => self.links += 1,
            ["ORCONN", _, "CLOSED", ..] => self.links = self.links.saturating_sub(1),
            ["CIRC", _, "BUILT", ..] | ["STATUS_CLIENT", _, "CIRCUIT_ESTABLISHED", ..] => {
                self.has_circuit = true;
            }
            ["STATUS_CLIENT", _, "CIRCUIT_NOT_ESTABLISHED", ..] => self.has_circuit = false,
            ["STATUS_CLIENT", _, "BOOTSTRAP", progress, ..] => {
                self.is_bootstrapped = progress == "PROGRESS=100";
            }
            _ => {}
        }
    }

    fn go_online(&mut self) {
        self.controller.ask("SETCONF DisableNetwork=\"0\"");
        self.wait_until(|it| it.is_bootstrapped && it.has_circuit && it.links > 0);
    }

    fn go_offline(&mut self) {
        self.controller.ask("SETCONF DisableNetwork=\"1\"");
        self.wait_until(|it| it.links == 0);
        self.has_circuit = false;
    }
}

#[test]
fn briar_comes_online_publishes_and_comes_back_through_a_bridge() {
    run_on(Ours);
}

pub fn run_on(implementation: Implementation) {
    let scene = scene_for(implementation);
    let ports = Ports::anywhere(2).unwrap();
    let control_port = ports.first();
    let socks_port = ports.first() + 1;
    let data = scene.path(".tor");
    let transport = unpacked("bin/obfs4proxy");
    let (mut command, mut torrc) = executable(&scene, implementation);
    torrc += &format!(
        "ControlPort {control_port}\nCookieAuthentication 1\nDataDirectory {}\nDisableNetwork 1\n\
         SafeSocks 1\nSocksPort {socks_port}\nGeoIPFile\nGeoIPv6File\nConnectionPadding 0\n",
        data.display()
    );
    for name in ["obfs4", "meek_lite", "snowflake"] {
        torrc += &format!("ClientTransportPlugin {name} exec {}\n", transport.display());
    }
    fs::write(scene.path("torrc"), torrc).unwrap();
    command.args(["--defaults-torrc", "/dev/null", "-f"]).arg(scene.path("torrc"));
    command.args(["__OwningControllerProcess", &std::process::id().to_string()]);
    let tor = Running::start(&scene, "tor", &mut command);
    tor.wait_for(|output| output.find("Opened Control listener"));
    let cookie = || fs::read(data.join("control_auth_cookie")).unwrap_or_default();
    eventually(|| cookie().len() == 32);

    let mut controller = Controller::unauthenticated(&Endpoint::Tcp(control_port));
    controller.ask(&format!("AUTHENTICATE {}", HEXUPPER.encode(&cookie())));
    controller.ask("TAKEOWNERSHIP");
    controller.ask("RESETCONF __OwningControllerProcess");
    controller.ask("SETEVENTS CIRC ORCONN STATUS_GENERAL STATUS_CLIENT HS_DESC NOTICE WARN ERR");
    assert!(controller.ask("GETINFO status/bootstrap-phase").contains(" PROGRESS=0 "));
    assert_eq!(controller.field("GETINFO status/circuit-established", "established"), "0");
    // It changes the two families one at a time, so for a moment neither is in use.
    for setting in ["ClientUseIPv6=\"0\"", "ClientUseIPv4=\"0\"", "ClientUseIPv6=\"1\""] {
        controller.ask(&format!("SETCONF {setting}"));
    }
    controller.ask("SETCONF ClientUseIPv4=\"1\"");
    controller.ask("SETCONF ClientUseIPv6=\"0\"");
    let mut briar = Wrapper { controller, is_bootstrapped: false, has_circuit: false, links: 0 };
    briar.go_online();
    briar.controller.ask("SETCONF ConnectionPadding=\"1\"");

    let inbox = web::serve(Endpoint::Tcp(0), "Briar's inbox").unwrap();
    let add = format!("ADD_ONION NEW:ED25519-V3 Port=80,{}", inbox.endpoint());
    let id = briar.controller.field(&add, "ServiceID");
    let (contact, mut contacts_controller) = daemon(&scene, Stock, "contact", &[]);
    let contacts_inbox = web::serve(Endpoint::Tcp(0), "the contact's inbox").unwrap();
    let contacts_address = publish(&mut contacts_controller, contacts_inbox.endpoint(), "");
    briar.controller.event(&[&format!("650 HS_DESC UPLOADED {id} ")]);
    assert_eq!(fetch(&contact.socks(), &format!("{id}.onion"), 80), "Briar's inbox");

    let bridge = StockBridge::start(&scene, "bridge");
    briar.go_offline();
    briar.controller.ask(&format!("SETCONF UseBridges=\"1\" Bridge=\"{}\"", bridge.obfs4_line()));
    briar.go_online();
    let socks = Socks::new(Endpoint::Tcp(socks_port));
    assert_eq!(fetch(&socks, &contacts_address, 80), "the contact's inbox");
    let links = briar.controller.ask("GETINFO orconn-status");
    let mut connected = links.lines().filter(|line| line.ends_with(" CONNECTED")).peekable();
    assert!(connected.peek().is_some(), "{links}");
    assert!(connected.all(|line| line.contains(bridge.fingerprint())), "{links}");

    briar.controller.ask("SETCONF UseBridges=\"0\"");
    briar.controller.ask(&format!("DEL_ONION {id}"));
    briar.controller.ask("SIGNAL TERM");
    eventually(|| tor.succeeded().is_some());
    assert_eq!(tor.succeeded(), Some(true));
}
