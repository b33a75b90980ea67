//! Our own controller against real sockets and files.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use tokio::runtime::Runtime;

use super::*;
use crate::Controller;
use crate::socket::ListenerKind;
use tearless_torrc::locate;

struct Running {
    config: Control,
    daemon: Arc<Daemon>,
    runtime: Runtime,
    home: Home,
}

fn configure(torrc: &str) -> (Control, Home) {
    let home = Home::new(torrc);
    (locate::control(Some(&home.torrc()), Some("/dev/null".as_ref())).unwrap(), home)
}

fn start(torrc: &str) -> Running {
    let (config, home) = configure(torrc);
    let runtime = Runtime::new().unwrap();
    let daemon = runtime.block_on(async {
        let daemon = home.daemon();
        daemon.start().await.map(|()| daemon).unwrap()
    });
    Running { config, daemon, runtime, home }
}

fn failure(config: &Control, password: Option<&[u8]>) -> String {
    format!("{:#}", Controller::connect_to(config, password).err().unwrap())
}

#[test]
fn an_automatic_port_and_the_cookie_are_found_through_files_that_go_with_the_daemon() {
    let running = start(
        "ControlPort auto\nControlPortWriteToFile @/ports\nControlPortFileGroupReadable 1\n\
         CookieAuthentication 1\nHiddenServiceDir @/site\nHiddenServicePort 80\n\
         HiddenServiceOnionPass pow",
    );
    let mut controller = Controller::connect_to(&running.config, None).unwrap();
    let refusal = controller.grant_passes(0, 30).unwrap_err().to_string();
    assert_eq!(refusal, "the daemon refused: No visitor has that circuit (552)");
    assert!(controller.rotate_pass_key(&format!("{ADDRESS}\r\nONIONPASS_GRANT 7 1")).is_err());
    let hostname = fs::read_to_string(running.home.path("site/hostname")).unwrap();
    controller.rotate_pass_key(hostname.trim_end()).unwrap();

    let paths = ["control_auth_cookie", "ports"].map(|name| running.home.path(name));
    let mode = |path| fs::metadata(path).ok().map(|found| found.permissions().mode() & 0o777);
    assert_eq!(paths.each_ref().map(mode), [Some(0o600), Some(0o640)]);
    running.runtime.block_on(async { running.daemon.stop() });
    assert_eq!(paths.each_ref().map(mode), [None, None]);
}

#[test]
fn a_password_serves_when_the_cookie_cannot_be_read() {
    let hash = HashedPassword::new(PASSWORD);
    let running = start(&format!(
        "ControlSocket @/run/s\nCookieAuthentication 1\nHashedControlPassword {hash}"
    ));
    fs::remove_file(running.home.path("control_auth_cookie")).unwrap();
    assert!(Controller::connect_to(&running.config, Some(PASSWORD)).is_ok());
    assert!(failure(&running.config, Some(b"guess")).contains("(515)"));
    assert!(failure(&running.config, None).contains("TEARLESS_CONTROL_PASSWORD"));
}

#[test]
fn a_listener_that_does_not_know_the_cookie_is_not_trusted() {
    let running = start("ControlSocket @/run/s\nCookieAuthentication 1");
    fs::write(running.home.path("control_auth_cookie"), [7; 32]).unwrap();
    assert!(failure(&running.config, None).contains("does not know the cookie"));
}

#[test]
fn a_daemon_that_cannot_be_reached_is_explained() {
    for (torrc, cause) in [
        ("", "has no control port"),
        ("ControlSocket @/s", "Is the daemon running?"),
        ("ControlPort auto", "without ControlPortWriteToFile"),
        ("ControlPort auto\nControlPortWriteToFile @/ports", "Is the daemon running?"),
    ] {
        let (config, _home) = configure(torrc);
        assert!(failure(&config, None).contains(cause), "{torrc}");
    }
}

#[test]
fn a_crowd_on_one_listener_is_capped_and_leaves_the_other_usable() {
    let running = start("ControlSocket @/run/public\nControlSocket @/run/private");
    let enter = |name: &str| {
        let mut stream = UnixStream::connect(running.home.path("run").join(name))?;
        stream.write_all(b"AUTHENTICATE\r\n")?;
        stream.read_exact(&mut [0; 8]).map(|()| stream)
    };
    let _crowd: Vec<_> =
        (0..ListenerKind::Control.max_connections()).map(|_| enter("public").unwrap()).collect();
    assert!(enter("public").is_err() && enter("private").is_ok());
}

#[test]
fn the_status_socket_is_private_and_capped_and_goes_with_the_daemon() {
    let running = start("");
    let path = running.home.path("tearless-status");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let enter = || {
        let mut reports = crate::status::Reports::open(&running.home.path(""))?;
        reports.receive().map(|_| reports)
    };
    let _crowd: Vec<_> =
        (0..ListenerKind::Status.max_connections()).map(|_| enter().unwrap()).collect();
    assert!(enter().is_err());
    running.runtime.block_on(async { running.daemon.stop() });
    assert!(!path.exists());
}
