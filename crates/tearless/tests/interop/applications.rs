//! Applications that are built on tor, run on Tearless.
//!
//! LND's module, the vanguards add-on and Firefox are the real programs. Tor Browser and Briar are
//! played by the commands that they send. `comparison` holds the whole control port against tor's.

mod briar;
mod comparison;
mod firefox;
mod gateway;
mod lnd;
mod tor_browser;
mod vanguards;

use std::process::Command;

use tearless_lab::{Daemon, Endpoint, Program, public_rules, quote};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Controller, Scene};

/// Where an application runs on this implementation. Stock tor cannot dial loopback from an address
/// of its own, so under the public rules the relays would ban it.
fn scene_for(implementation: Implementation) -> Scene {
    match implementation {
        Ours => Scene::public_rules(Stock),
        Stock => Scene::shared(),
    }
}

/// The daemon as an application starts it, and the torrc lines that keep it on the scene's network.
fn executable(scene: &Scene, implementation: Implementation) -> (Command, String) {
    let command = match implementation.program() {
        Program::Stock(stock) => Command::new(stock.tor()),
        Program::Tearless(path) => Command::new(path),
    };
    let address = public_rules::address_of(&scene.path("application"));
    (command, format!("{}\nOutboundBindAddress {address}\n", scene.network.torrc()))
}

/// A bootstrapped daemon, and a controller for it.
fn daemon(
    scene: &Scene,
    implementation: Implementation,
    name: &str,
    lines: &[String],
) -> (Daemon, Controller) {
    let socket = scene.path(name).join("control");
    let access = [format!("ControlSocket {}", quote(&socket))];
    (scene.daemon(implementation, name, &[&access, lines].concat()), Controller::connect(&socket))
}

/// Hosts `backend` at port 80 of a new address, and returns that.
fn publish(controller: &mut Controller, backend: &Endpoint, arguments: &str) -> String {
    let add = format!("ADD_ONION NEW:BEST Port=80,{backend} {arguments}");
    format!("{}.onion", controller.field(add.trim_end(), "ServiceID"))
}

/// The fingerprints in the first path that `text` has, which is a circuit's event or status.
fn path_in(text: &str) -> Vec<String> {
    let path = text.split_whitespace().find(|word| word.starts_with('$')).unwrap_or_default();
    path.split(',').filter_map(|hop| Some(hop.get(1..41)?.to_owned())).collect()
}

/// The same scripts must pass with stock tor, or they are not what the applications do.
mod on_stock_tor {
    use super::*;

    #[test]
    #[ignore = "checks the test, not Tearless"]
    fn tor_browser() {
        tor_browser::run_on(Stock);
    }

    #[test]
    #[ignore = "checks the test, not Tearless"]
    fn briar() {
        briar::run_on(Stock);
    }
}
