//! `Sandbox 1`, as an operator sees it. The daemon's own tests attack it from the inside.

use std::fs;
use std::path::Path;

use rustix::process::{Signal, kill_process};
use tearless_lab::{Endpoint, Scratch, SocksError, onion_address, web};

use super::{OFFLINE, Reloadable, pid_in, start_offline, tearless};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{
    Controller, Scene, eventually, fetch, on_a_new_circuit, port_of, wait_for_log,
};

const NO_CLIENT_KEY: u8 = 0xf4;
const NEW_KEY: &str = "descriptor:x25519:N2NU7BSRL6YODZCYPN4CREB54TYLKGIE2KYOQWLFYC23ZJVCE5DQ";

/// Saves a file as editors do: as a new one, which then takes the old one's name.
fn save(path: &Path, text: &str) {
    fs::write(path.with_extension("new"), text).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

fn has(file: &Path, text: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|all| all.contains(text))
}

#[test]
fn a_confined_daemon_serves_solves_puzzles_reloads_and_answers() {
    let scene = Scene::shared();
    let home = scene.path("service");
    let lines = |text: &str| -> Vec<String> {
        text.lines().map(|line| line.replace('@', home.to_str().unwrap())).collect()
    };
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let backend = format!("HiddenServicePort 80 localhost:{}", port_of(site.endpoint()));
    let confined = format!(
        "Sandbox 1\nLog info stdout\nLog notice file @/notices\nControlSocket @/run/control\n\
         %include @/*.conf\nHiddenServiceDir @/site\n{backend}\n\
         HiddenServiceOnionPass pow\nHiddenServiceOnionPassPrice 1"
    );
    let service = Reloadable::start(&scene, Ours, "service", &lines(&confined));
    let address = onion_address(&home.join("site")).unwrap();
    let stock = scene.daemon(Stock, "stock", &[]);
    assert_eq!(fetch(&stock.socks(), &address, 80), "hello");

    // Passes cost a puzzle, which one confined daemon solves and the other checks.
    for compiles in ["auto", "1"] {
        let options = format!(
            "Sandbox 1\nLog info stdout\nOnionPassWallet disk\nOnionPassBatch 2\n\
             CompiledProofOfWorkHash {compiles}"
        );
        let client = scene.daemon(Ours, compiles, &lines(&options));
        assert_eq!(fetch(&client.socks(), &address, 80), "hello");
        wait_for_log(&client, "Solved a puzzle");
        eventually(|| scene.path(compiles).join("data/tearless-wallet").exists());
    }

    let threads = fs::read_dir(format!("/proc/{}/task", service.pid.as_raw_pid())).unwrap();
    let statuses = threads.flatten().flat_map(|it| fs::read_to_string(it.path().join("status")));
    let statuses: Vec<_> = statuses.collect();
    let is_confined = |status: &String| status.contains("NoNewPrivs:\t1\nSeccomp:\t2");
    assert!(statuses.len() > 1 && statuses.iter().all(is_confined), "{statuses:#?}");

    fs::rename(home.join("notices"), home.join("notices.1")).unwrap();
    save(&home.join("torrc"), &(fs::read_to_string(home.join("torrc")).unwrap() + "SafeSocks 1"));
    save(
        &home.join("added.conf"),
        &lines(&format!("HiddenServiceDir @/data/added\n{backend}")).join("\n"),
    );
    let mut controller = Controller::connect(&home.join("run/control"));
    controller.ask("SIGNAL RELOAD");
    assert_eq!(controller.field("GETCONF SafeSocks", "SafeSocks"), "1");
    assert!(has(&home.join("notices"), "Read configuration file"));
    assert_eq!(
        fetch(&stock.socks(), &onion_address(&home.join("data/added")).unwrap(), 80),
        "hello"
    );
    assert!(!controller.field("GETINFO process/user", "process/user").is_empty());
    let status = tearless(&home, &["status", "--data-directory", "data"], "").unwrap();
    assert!(status.contains(&address), "{status}");

    save(&home.join("site/authorized_clients/alice.auth"), NEW_KEY);
    controller.ask("SIGNAL RELOAD");
    let stranger = scene.daemon(Ours, "stranger", &[]);
    eventually(|| {
        let visit = on_a_new_circuit(&stranger.socks()).connect(&address, 80);
        matches!(visit, Err(SocksError::Refused(NO_CLIENT_KEY)))
    });

    assert!(service.daemon.stop().unwrap().success());
    assert!(!home.join("run/control").exists() && !scene.path("service.pid").exists());
}

#[test]
fn what_lies_outside_the_sandbox_is_refused_and_nothing_else() {
    for sandbox in [0, 1] {
        let scratch = Scratch::new().unwrap();
        let home = scratch.path();
        let lines = format!(
            "Sandbox {sandbox}\nControlSocket @/control\nPidFile @/pid\nControlPortWriteToFile @/ports"
        );
        let daemon = start_offline(Ours, home, &lines).unwrap();
        let mut controller = Controller::connect(&home.join("control"));
        let mut reply_to =
            |command: &str| controller.reply_to(&command.replace('@', home.to_str().unwrap()));

        assert!(reply_to("SETCONF ContactInfo=me").starts_with("250"));
        assert!(reply_to("SAVECONF").starts_with("250"));
        assert!(has(&home.join("torrc"), "ContactInfo me") && home.join("torrc.orig.1").exists());
        assert!(reply_to("SETCONF Log=\"notice file @/data/log\" Log=notice").starts_with("250"));
        let other = 1 - sandbox;
        assert!(reply_to(&format!("SETCONF Sandbox={other}")).starts_with("553"));

        fs::write(home.join("stranger"), "ContactInfo secret").unwrap();
        let torrc = fs::read_to_string(home.join("torrc")).unwrap();
        let reply = reply_to(&format!("+LOADCONF\r\n{torrc}%include @/stranger\r\n."));
        assert_eq!(reply.contains("with Sandbox 1"), sandbox == 1, "{reply}");
        assert_eq!(reply_to("GETCONF ContactInfo").contains("secret"), sandbox == 0);

        for change in [
            "HiddenServiceDir=@/site HiddenServicePort=80",
            "Log=\"notice file @/elsewhere\"",
            "CompiledProofOfWorkHash=1",
        ] {
            let reply = reply_to(&format!("SETCONF {change}"));
            let expected =
                ["250 OK", "553 Transition not allowed: While Tor is running with Sandbox"];
            assert!(reply.starts_with(expected[sandbox]), "{reply}");
        }

        // Its second process must neither outlive it nor keep its directory locked.
        let pid = pid_in(&home.join("pid")).unwrap();
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", pid.as_raw_pid()));
        kill_process(pid, Signal::KILL).unwrap();
        drop(daemon);
        for child in children.unwrap_or_default().split_whitespace() {
            let status = Path::new("/proc").join(child).join("status");
            eventually(|| !status.exists() || has(&status, "zombie"));
        }
        assert!(start_offline(Ours, home, &lines).unwrap().stop().unwrap().success());
        assert!(["control", "pid", "ports"].iter().all(|name| !home.join(name).exists()));
    }
}

#[test]
fn a_managed_transport_is_refused_in_a_sandbox_as_by_tor() {
    let scratch = Scratch::new().unwrap();
    let lines = "Sandbox 1\nClientTransportPlugin obfs4 exec /usr/bin/obfs4proxy";
    for implementation in [Ours, Stock] {
        let log = start_offline(implementation, scratch.path(), lines).unwrap_err();
        assert!(log.contains("Managed proxies are not compatible with Sandbox mode"), "{log}");
    }
    let unmanaged = format!(
        "{OFFLINE}DataDirectory data\nSandbox 1\nClientTransportPlugin obfs4 socks5 127.0.0.1:1"
    );
    let verify = ["--defaults-torrc", "/dev/null", "-f", "-", "--verify-config"];
    tearless(scratch.path(), &verify, &unmanaged).unwrap();
}
