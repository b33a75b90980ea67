//! Several `tearless serve` commands of one user.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use tearless_daemon::status::Reports;
use tearless_lab::{Endpoint, web};

use super::{Running, port_of};
use crate::harness::Implementation::Stock;
use crate::harness::{PATIENCE, Scene, TEARLESS, eventually, fetch};

#[test]
fn all_of_a_users_serve_commands_share_one_daemon_and_the_guards_that_a_port_had() {
    let scene = Scene::shared();
    let root = scene.path(".local/state/tearless/serve");
    let torrc = scene.path("network.torrc");
    fs::write(&torrc, scene.network.torrc()).unwrap();
    let pages = ["first", "second", "third"];
    let sites = pages.map(|page| web::serve(Endpoint::Tcp(0), page).unwrap());
    let port = |number: usize| port_of(sites[number].endpoint()).to_string();
    let command = |number, torrc: &std::path::Path| {
        let mut serve = Command::new(TEARLESS);
        serve.env_clear().env("HOME", scene.path(""));
        serve.args(["serve", &port(number), "-f"]).arg(torrc);
        serve
    };
    let serve = |number: usize| Running::start(&scene, pages[number], &mut command(number, &torrc));
    let report = |number| Reports::open(&root.join(port(number))).unwrap().receive().unwrap();
    let sample = |directory: &std::path::Path| {
        let file = fs::read(directory.join("tearless-guards.json")).unwrap();
        let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
        let guards = file["state"]["default"]["guards"].as_array().unwrap().iter();
        guards.map(|guard| (guard["id"].clone(), guard["added_at"].clone())).collect::<Vec<_>>()
    };

    // This leaves the port's directory as a daemon of its own does.
    let own = root.join(port(0));
    let elsewhere = scene.path("elsewhere");
    let alone =
        Running::start(&scene, "alone", command(0, &torrc).arg("--data-directory").arg(&elsewhere));
    let first_address = alone.wait_for_address();
    alone.signal(Signal::TERM);
    alone.finish("");
    fs::create_dir_all(&root).unwrap();
    fs::rename(&elsewhere, &own).unwrap();
    let guards = sample(&own);

    let second = serve(1);
    second.wait_for_address();
    let first =
        Running::start(&scene, "first", command(0, &torrc).arg("--data-directory").arg(&own));
    let third = serve(2);
    assert_eq!(first.wait_for_address(), first_address);
    let visitor = scene.daemon(Stock, "visitor", &[]);
    for (running, page) in [&first, &second, &third].into_iter().zip(pages) {
        assert_eq!(fetch(&visitor.socks(), &running.wait_for_address(), 80), page);
    }
    assert_eq!((report(0).pid, report(2).services.len()), (report(1).pid, 3));
    let shared = fs::read_link(own.join("tearless-status")).unwrap().with_file_name("");
    assert!(sample(&shared).starts_with(&guards) && sample(&own) == guards);

    let again = Running::start(&scene, "again", &mut command(2, &torrc));
    again.wait_for(|said| said.find("is already being served"));
    drop(third);
    eventually(|| report(0).services.len() == 2);
    let other = scene.path("other.torrc");
    fs::write(&other, format!("{}\nSafeLogging 0\n", scene.network.torrc())).unwrap();
    let unlike = Running::start(&scene, "unlike", &mut command(2, &other));
    unlike.wait_for(|said| said.find("with another torrc"));

    let leader = report(0).pid;
    let open = visitor.socks().connect_within(PATIENCE, &first_address, 80).unwrap();
    second.signal(Signal::INT);
    second.wait_for(|said| said.find("is no longer published"));
    assert_eq!((report(0).pid, report(0).services.len()), (leader, 1));
    assert_eq!(web::get(open, &first_address, "/").unwrap(), "first");
    let back = Running::start(&scene, "back", &mut command(1, &torrc));
    eventually(|| report(0).services.len() == 2);
    drop(back);

    second.signal(Signal::TERM);
    second.finish("");
    eventually(|| {
        let report = Reports::open(&own).ok().and_then(|mut reports| reports.receive().ok());
        report.is_some_and(|it| {
            it.pid != leader && it.services.len() == 1 && it.services[0].problems.is_empty()
        })
    });
    assert_eq!(fetch(&scene.daemon(Stock, "later", &[]).socks(), &first_address, 80), "first");
    assert_eq!(first.output().matches(".onion").count(), 1);

    // A command that stays for others ends with the last of them.
    let last = Running::start(&scene, "last", &mut command(2, &torrc));
    eventually(|| report(0).services.len() == 2);
    first.signal(Signal::TERM);
    first.wait_for(|said| said.find("is no longer published"));
    drop(last);
    first.finish("");
}
