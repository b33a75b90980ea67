//! Stock visitors who take more streams, sockets or memory than there is, under the public rules.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::Value;
use tearless_lab::{Daemon, Endpoint, Server, Socket, Socks, onion_address, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::traffic::{assert_arrives, payload};
use crate::harness::{PATIENCE, Scene, echo_server, eventually, fetch, host, wait_for_log};
use crate::operating::{Reloadable, tearless};

/// The ports of a [`Site`]: a web page, and the backend that the test brings.
const PAGE: u16 = 80;
const TESTED: u16 = 81;

/// A service that has served its stock visitor once.
struct Site {
    service: Reloadable,
    visitor: Daemon,
    address: String,
    page: Server,
    scene: Scene,
}

impl Site {
    fn start(backend: &Endpoint, options: &[&str]) -> Self {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let scene = Scene::public_rules(Stock);
        let page = web::serve(Endpoint::Tcp(0), "hello").unwrap();
        let mut lines = host(&scene.path("keys"), &[(PAGE, page.endpoint()), (TESTED, backend)]);
        lines.extend(options.iter().map(|line| line.to_string()));
        let service = Reloadable::start(&scene, Ours, "service", &lines);
        let visitor = scene.daemon(Stock, "visitor", &[]);
        let address = onion_address(&scene.path("keys")).unwrap();
        assert_eq!(fetch(&visitor.socks(), &address, PAGE), "hello");
        Self { service, visitor, address, page, scene }
    }

    /// As `ulimit -n` would have.
    fn limit_descriptors(&self, limit: u64) {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit.max(1024)) };
        prlimit(Some(self.service.pid), Resource::Nofile, limit).unwrap();
    }

    fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.service.pid.as_raw_nonzero())).unwrap().count()
    }

    fn services(&self) -> Vec<Value> {
        let arguments = ["status", "--json", "--data-directory", "data"];
        let report = tearless(&self.scene.path("service"), &arguments, "").unwrap();
        serde_json::from_str::<Value>(&report).unwrap()["services"].as_array().unwrap().clone()
    }

    fn streams(&self, field: &str) -> u64 {
        self.services()[0]["streams"][field].as_u64().unwrap()
    }

    /// The visitor's SocksPort, for the circuit of this name.
    fn circuit(&self, name: impl ToString) -> Socks {
        self.visitor.socks().with_credentials(&name.to_string(), "-")
    }

    /// Asks for a stream to the tested backend, and does not wait for the answer.
    fn ask_for_stream(&self) -> Socket {
        let mut socket = self.visitor.socks().proxy().connect().unwrap();
        let socks4a = [&[4, 1, 0, TESTED as u8, 0, 0, 0, 1, 0], self.address.as_bytes(), &[0]];
        socket.write_all(&socks4a.concat()).unwrap();
        socket
    }
}

/// A backend that keeps its connections, and never reads them.
fn deaf_backend(endpoint: Endpoint) -> Server {
    let connections = Mutex::new(Vec::new());
    Server::start(endpoint, move |connection| connections.lock().unwrap().push(connection)).unwrap()
}

#[test]
fn one_visitors_idle_streams_leave_room_for_others_for_a_reload_and_for_status() {
    let backend = deaf_backend(Endpoint::Tcp(0));
    let site = Site::start(backend.endpoint(), &[]);
    site.limit_descriptors(1024);
    let early = site.circuit("early").connect_within(PATIENCE, &site.address, PAGE).unwrap();
    let _idle: Vec<_> = (0..1500).map(|_| site.ask_for_stream()).collect();
    eventually(|| {
        let streams = &site.services()[0]["streams"];
        let counts = ["open", "refused", "evicted"].map(|field| streams[field].as_u64().unwrap());
        counts.iter().sum::<u64>() > 1500
    });
    // A stream counts as open a moment before its connection to the backend is made.
    eventually(|| site.descriptors() >= 800);
    assert!(site.descriptors() < 950, "{}", site.descriptors());

    for other in 0..3 {
        let stream = site.circuit(other).connect(&site.address, PAGE).unwrap();
        assert_eq!(web::get(stream, &site.address, "/").unwrap(), "hello");
    }
    assert_eq!(web::get(early, &site.address, "/").unwrap(), "hello");

    // The daemon's own applications get descriptors too, though they need more than the reserve.
    let proxy = site.service.daemon.socks();
    let _applications: Vec<_> = (0..200).map(|_| proxy.proxy().connect().unwrap()).collect();
    eventually(|| site.streams("open") < 700);

    let added = host(&site.scene.path("added"), &[(PAGE, site.page.endpoint())]).join("\n");
    site.service.edit(|torrc| format!("{torrc}\n{added}\n"));
    site.service.reload();
    eventually(|| onion_address(&site.scene.path("added")).is_ok());
    let added = onion_address(&site.scene.path("added")).unwrap();
    assert_eq!(fetch(&site.visitor.socks(), &added, PAGE), "hello");
    wait_for_log(&site.service.daemon, "is short of sockets or memory");
    let log = site.service.daemon.log();
    assert!(!log.contains("os error 24"), "{log}");
}

#[test]
fn a_visitor_with_many_circuits_loses_its_idle_streams_and_a_busy_one_stays() {
    let echo = echo_server();
    let site = Site::start(echo.endpoint(), &[]);
    // Half of these are in reserve.
    site.limit_descriptors(48);
    let open = |name| site.circuit(name).connect_within(PATIENCE, &site.address, TESTED).unwrap();
    let busy = open(0);
    let mut idle = Vec::new();
    for name in 1..=40 {
        idle.push(open(name));
        assert_arrives(&busy, &busy, 100);
    }
    eventually(|| site.streams("evicted") >= 41 - 24 && site.services()[0]["state"] == "degraded");
    assert_eq!(site.streams("refused"), 0);

    // What `status` advises makes room for them all.
    eventually(|| {
        idle.push(open(1));
        site.services()[0]["limit"]["remedy"].as_str().is_some_and(|it| it.contains("open files"))
    });
    site.limit_descriptors(1024);
    let all: Vec<_> = (1..=40).map(open).collect();
    all.iter().for_each(|stream| assert_arrives(stream, stream, 100));
}

#[test]
fn connections_to_a_backend_that_never_accepts_end_with_their_streams() {
    // With no backlog they stay pending. With room, the kernel completes them.
    for backlog in [0, 1024] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Endpoint::Tcp(listener.local_addr().unwrap().port());
        let listener = Socket::from(listener);
        listener.listen(backlog).unwrap();
        let site = Site::start(&endpoint, &[]);
        let before = site.descriptors();
        let streams: Vec<_> = (0..300).map(|_| site.ask_for_stream()).collect();
        eventually(|| site.descriptors() > before + 290);
        let abandoned = Instant::now();
        drop(streams);
        eventually(|| site.descriptors() < before + 10);
        // Left to their own timeouts, they would last for 60 and 30 seconds.
        assert!(abandoned.elapsed() < Duration::from_secs(20), "{:?}", abandoned.elapsed());
    }
}

#[test]
fn uploads_to_a_backend_that_never_reads_keep_within_the_memory_limit() {
    const MEBIBYTES: u64 = 8;
    const UPLOADS: u64 = 30;
    // Linux may grow a TCP socket's buffer until it takes a whole upload.
    let scratch = tearless_lab::Scratch::new().unwrap();
    let backend = deaf_backend(Endpoint::Unix(scratch.path().join("backend")));
    let site = Site::start(backend.endpoint(), &[&format!("MaxMemInQueues {MEBIBYTES} MB")]);
    let before = site.service.daemon.peak_resident_bytes().unwrap();
    let upload = payload(420_000);
    let mut streams = Vec::new();
    for round in 0..5 {
        for _ in 0..UPLOADS {
            let socks = site.circuit(round);
            let mut stream = socks.connect_within(PATIENCE, &site.address, TESTED).unwrap();
            let _may_be_evicted_already = stream.write_all(&upload);
            streams.push(stream);
        }
    }
    // The kernel takes about half of each upload.
    let most_streams = (MEBIBYTES << 20) / 150_000;
    eventually(|| site.streams("open") <= most_streams);
    let growth = site.service.daemon.peak_resident_bytes().unwrap() - before;
    eprintln!("{} descriptors; the peak grew by {growth} bytes from {before}", site.descriptors());
    assert!(site.descriptors() as u64 <= most_streams + 30);
    assert!(growth < 2 * (MEBIBYTES << 20));
    eventually(|| site.streams("evicted") > UPLOADS && site.streams("evicted_circuits") > 0);
    wait_for_log(&site.service.daemon, "raise MaxMemInQueues");
    assert_eq!(fetch(&site.circuit("other"), &site.address, PAGE), "hello");
}

#[test]
fn a_service_holds_no_descriptor_of_its_own() {
    serve_many(20, 64);
}

#[test]
#[ignore = "its 9,000 circuits would starve the other tests on two cores"]
fn four_hundred_services_serve_with_1024_descriptors() {
    serve_many(400, 1024);
}

fn serve_many(count: usize, limit: u64) {
    let site = Site::start(&Endpoint::Tcp(1), &[]);
    site.limit_descriptors(limit);
    let before = site.descriptors();
    let directory = |number| site.scene.path(&format!("keys{number}"));
    let lines = (1..count).flat_map(|it| host(&directory(it), &[(PAGE, site.page.endpoint())]));
    site.service.edit(|torrc| format!("{torrc}\n{}\n", lines.collect::<Vec<_>>().join("\n")));
    site.service.reload();
    for number in 1..count {
        let points = directory(number).join("introduction_points");
        eventually(|| fs::read_dir(&points).is_ok_and(|files| files.count() > 3));
    }
    eventually(|| site.descriptors() < before + 10);
    eventually(|| site.services().len() == count);
    for number in [1, count / 2, count - 1] {
        let address = onion_address(&directory(number)).unwrap();
        assert_eq!(fetch(&site.visitor.socks(), &address, PAGE), "hello");
    }
    eprintln!("{count} services hold {} descriptors", site.descriptors());
}
