//! A real browser, with Tearless as its only way out.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use tearless_lab::{Endpoint, Ports, Server, Socket};

use super::{daemon, publish, scene_for};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Running, eventually, fetch};

/// Once the picture has loaded, the script reports what the page shows.
const PAGE: &str = r#"<!doctype html><h1>behind-an-onion</h1><img src="/picture.svg"><script>
onload = () => fetch(`/shown/${document.querySelector("h1").innerText}/${document.images[0].width}`);
</script>"#;
const PICTURE: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="37" height="5"/>"#;

/// Everything goes to the proxy, names too, and there is no falling back on a direct connection.
const PREFERENCES: [(&str, &str); 12] = [
    ("network.proxy.type", "1"),
    ("network.proxy.socks", "\"127.0.0.1\""),
    ("network.proxy.socks_remote_dns", "true"),
    ("network.proxy.socks5_remote_dns", "true"),
    ("network.proxy.failover_direct", "false"),
    ("network.proxy.allow_bypass", "false"),
    ("network.dns.disabled", "true"),
    ("network.dns.blockDotOnion", "false"),
    ("network.trr.mode", "5"),
    ("network.captive-portal-service.enabled", "false"),
    ("network.connectivity-service.enabled", "false"),
    ("dom.security.https_first", "false"),
];

/// Answers one request, and returns its path.
fn answer(mut connection: &Socket) -> Option<String> {
    let lines = BufReader::new(connection).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head.first()?.split(' ').nth(1)?;
    let (kind, body) =
        if path == "/picture.svg" { ("image/svg+xml", PICTURE) } else { ("text/html", PAGE) };
    write!(connection, "HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n{body}").ok()?;
    Some(path.to_owned())
}

#[test]
#[ignore = "needs firefox-esr, and much CPU time"]
fn firefox_shows_an_onion_page() {
    let scene = scene_for(Ours);
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let site = Server::start(Endpoint::Tcp(0), move |connection| {
        let path = answer(&connection);
        seen.lock().unwrap().extend(path);
    });
    let site = site.unwrap();
    let (_service, mut controller) = daemon(&scene, Stock, "service", &[]);
    let address = publish(&mut controller, site.endpoint(), "");

    // This port refuses whatever else the browser asks for by itself.
    let ports = Ports::anywhere(1).unwrap();
    let port = ports.first().to_string();
    let client = scene.daemon(Ours, "client", &[format!("SocksPort {port} OnionTrafficOnly")]);
    assert_eq!(fetch(&client.socks(), &address, 80), PAGE);

    let profile = scene.path("profile");
    fs::create_dir(&profile).unwrap();
    let preferences = PREFERENCES.into_iter().chain([("network.proxy.socks_port", port.as_str())]);
    let lines = preferences.map(|(name, value)| format!("user_pref({name:?}, {value});\n"));
    fs::write(profile.join("user.js"), lines.collect::<String>()).unwrap();
    let mut firefox = Command::new("firefox-esr");
    firefox.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", &profile);
    firefox.args(["--headless", "--no-remote", "--profile"]).arg(&profile);
    let firefox = Running::start(&scene, "firefox", firefox.arg(format!("http://{address}/")));
    eventually(|| {
        assert_eq!(firefox.succeeded(), None);
        requests.lock().unwrap().iter().any(|path| path == "/shown/behind-an-onion/37")
    });
}
