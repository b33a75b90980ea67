//! The same contract on a real server and in memory, and each way of reaching a server.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};
use tearless_host::{Connection, Host, Task, lock};
use tearless_lab::{Ports, Scratch, StoreServer};
use tearless_service::{MAX_MEMBERS, MAX_RECORD_LEN, Store, StoreFailure, StoreName};
use tokio::time::{sleep, timeout};

use crate::{Dialler, MemoryStore, Range, ServerStore, Snapshot};

const TABLE: StoreName = [1; 16];
const SET: StoreName = [2; 16];
const LONG: Duration = Duration::from_secs(3600);

#[derive(Clone)]
struct Loopback(Arc<Mutex<Range>>);

impl Dialler for Loopback {
    fn range(&self) -> Range {
        *lock(&self.0)
    }

    fn tcp(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Connection>> {
        assert!(address.ip().is_loopback());
        Host::default().transport.connect(address)
    }

    fn onion<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Connection>> {
        async { Err(io::ErrorKind::Unsupported.into()) }.boxed()
    }
}

struct Connected {
    store: Arc<ServerStore>,
    dialler: Loopback,
    _task: Task,
}

impl Connected {
    fn to(url: &str) -> Self {
        let dialler = Loopback(Arc::new(Range::Internet.into()));
        let store = Arc::new(ServerStore::new(url.parse().unwrap(), dialler.clone()));
        let running = store.clone();
        Self { store, dialler, _task: Task::spawn(async move { running.run().await }) }
    }

    async fn incarnation(&self) -> Vec<u8> {
        until(async || self.store.add(TABLE, [0; 16], [0; 8], None).await.ok()).await.incarnation
    }

    async fn fails_with(&self, cause: &str) {
        until(async || {
            let StoreFailure(text) = self.store.add(TABLE, SET, [0; 8], None).await.err()?;
            println!("{text}");
            text.contains(cause).then_some(())
        })
        .await;
    }
}

async fn until<T>(attempt: impl AsyncFn() -> Option<T>) -> T {
    let attempts = async {
        loop {
            match attempt().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    timeout(Duration::from_secs(90), attempts).await.expect("it happens in the end")
}

async fn keeps_the_contract(one: &dyn Store, other: &dyn Store) {
    let list = async |store: &dyn Store, table, member, record: &[u8], lifetime| {
        let mut answer = store.exchange(table, [member; 8], record.into(), lifetime).await?;
        answer.records.sort();
        Ok::<_, StoreFailure>(answer.records)
    };
    let moment = Duration::from_millis(1);
    assert_eq!(list(one, TABLE, 1, b"old", LONG).await.unwrap(), [b"old"]);
    assert_eq!(list(one, TABLE, 1, b"a\0\xff", LONG).await.unwrap(), [b"a\0\xff"]);
    assert_eq!(list(other, TABLE, 2, b"bbb", moment).await.unwrap(), [b"a\0\xff", b"bbb"]);
    until(async || (list(one, TABLE, 1, b"a", LONG).await.unwrap() == [b"a"]).then_some(())).await;

    let (full, longest) = ([3; 16], vec![7; MAX_RECORD_LEN]);
    for member in 0..MAX_MEMBERS as u8 {
        list(one, full, member, b"x", LONG).await.unwrap();
    }
    assert!(list(other, full, 200, b"x", LONG).await.unwrap_err().0.contains("as many machines"));
    let records = list(other, full, 0, &longest, LONG).await.unwrap();
    assert!(records.len() == MAX_MEMBERS && records[0] == longest);

    let add = async |store: &dyn Store, set, item, create| {
        let added = store.add(TABLE, set, [item; 8], create).await.unwrap();
        (added.is_new, added.len)
    };
    assert_eq!(add(one, SET, 1, None).await, (false, 0));
    assert_eq!(add(one, SET, 1, Some(LONG)).await, (true, 1));
    assert_eq!(add(other, SET, 1, None).await, (false, 1));
    let race = join_all([one, other].repeat(20).into_iter().map(|it| add(it, SET, 2, None))).await;
    assert_eq!(race.iter().filter(|&&outcome| outcome == (true, 2)).count(), 1);

    // A set that ends in its time is no loss.
    let before = one.exchange(TABLE, [1; 8], b"a".into(), LONG).await.unwrap().incarnation;
    add(one, [4; 16], 1, Some(moment)).await;
    until(async || (add(one, [4; 16], 1, None).await == (false, 0)).then_some(())).await;
    assert_eq!(other.add(TABLE, SET, [1; 8], None).await.unwrap().incarnation, before);
}

#[tokio::test]
async fn a_server_keeps_the_contract_by_tcp_and_by_its_socket() {
    let server = StoreServer::start().unwrap();
    let one = Connected::to(&format!("{}/3", server.url()));
    let other = Connected::to(&format!("{}?db=3", server.socket_url()));
    assert_eq!(one.incarnation().await, other.incarnation().await);
    keeps_the_contract(&*one.store, &*other.store).await;
    assert!(server.command(&["KEYS", "*"]).unwrap().is_empty(), "only database 3 is used");
}

#[tokio::test(start_paused = true)]
async fn the_store_in_memory_keeps_the_contract_and_fails_as_it_is_told_to() {
    let store = MemoryStore::default();
    let (one, other) = (store.connect(), store.connect());
    keeps_the_contract(&*one, &*other).await;

    let stale = store.snapshot();
    let add = async |by: &dyn Store| by.add(TABLE, SET, [9; 8], None).await;
    let first = add(&*one).await.unwrap();
    one.set_cut_off(true);
    assert!(add(&*one).await.is_err() && add(&*other).await.is_ok());
    store.set_down(true);
    assert!(add(&*other).await.is_err());
    store.restart(stale);
    let again = add(&*other).await.unwrap();
    assert!(first.is_new && again.is_new && first.incarnation != again.incarnation);
    store.restart(Snapshot::default());
    assert_eq!(add(&*other).await.unwrap().len, 0);
}

#[tokio::test]
async fn whatever_may_lose_a_write_changes_the_incarnation() {
    let mut server = StoreServer::start().unwrap();
    let connected = Connected::to(&server.url());
    let mut seen = vec![connected.incarnation().await];
    let mut has_changed = async || {
        let now = connected.incarnation().await;
        let is_new = !seen.contains(&now);
        seen.push(now);
        is_new
    };
    server.command(&["SCRIPT", "FLUSH"]).unwrap();
    server.command(&["CLIENT", "KILL", "TYPE", "normal"]).unwrap();
    assert!(!has_changed().await);

    server.command(&["FLUSHALL"]).unwrap();
    assert!(has_changed().await, "after a flush");

    connected.store.add(TABLE, SET, [1; 8], Some(LONG)).await.unwrap();
    let set = server.command(&["KEYS", "*:0202*"]).unwrap().remove(0);
    server.command(&[&b"DEL"[..], &set]).unwrap();
    connected.store.add(TABLE, SET, [1; 8], Some(LONG)).await.unwrap();
    assert!(has_changed().await, "after an eviction");

    let silent = Ports::anywhere(1).unwrap();
    server.command(&["REPLICAOF", "127.0.0.1", &silent.first().to_string()]).unwrap();
    connected.fails_with("it is a replica").await;
    server.command(&["REPLICAOF", "NO", "ONE"]).unwrap();
    assert!(has_changed().await, "after a promotion");

    server.command(&["SAVE"]).unwrap();
    server.kill();
    connected.fails_with("refused").await;
    server.restart().unwrap();
    assert!(has_changed().await, "after a restart with old data");
    assert_eq!(connected.store.add(TABLE, SET, [1; 8], None).await.unwrap().len, 1);
}

#[tokio::test]
async fn a_login_a_frozen_server_and_going_offline_each_have_their_error() {
    let mut server = StoreServer::start().unwrap();
    let address = server.address();
    server.command(&["ACL", "SETUSER", "me", "on", ">p@ss#", "~tl:*", "+@all"]).unwrap();
    Connected::to(&format!("redis://{address}")).fails_with("wants a password").await;
    Connected::to(&format!("redis://me:wrong@{address}")).fails_with("refuses the user").await;
    Connected::to(&format!("{}/999", server.url())).fails_with("database 999").await;

    let connected = Connected::to(&format!("redis://me:p@ss%23@localhost:{}", address.port()));
    let before = connected.incarnation().await;
    server.set_frozen(true).unwrap();
    connected.fails_with("did not answer").await;
    server.set_frozen(false).unwrap();
    assert_eq!(connected.incarnation().await, before);

    *lock(&connected.dialler.0) = Range::Offline;
    connected.fails_with("DisableNetwork").await;
    let clients = || server.command(&["CLIENT", "LIST"]).unwrap().concat();
    until(async || (!String::from_utf8_lossy(&clients()).contains("user=me")).then_some(())).await;
}

/// Writes a key and a certificate for 127.0.0.1 that is its own authority, and returns their file.
fn certificate(directory: &Path, name: &str) -> Result<String, Box<dyn std::error::Error>> {
    let group = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&group)?)?;
    let mut subject = X509Name::builder()?;
    subject.append_entry_by_text("CN", name)?;
    let subject = subject.build();
    let mut builder = X509::builder()?;
    builder.set_version(2)?;
    builder.set_subject_name(&subject)?;
    builder.set_issuer_name(&subject)?;
    builder.set_pubkey(&key)?;
    builder.set_not_before(&*Asn1Time::from_unix(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    let names =
        SubjectAlternativeName::new().ip("127.0.0.1").build(&builder.x509v3_context(None, None))?;
    builder.append_extension(names)?;
    builder.sign(&key, MessageDigest::sha256())?;
    let file = directory.join(name);
    fs::write(&file, [builder.build().to_pem()?, key.private_key_to_pem_pkcs8()?].concat())?;
    Ok(file.display().to_string())
}

#[tokio::test]
async fn tls_needs_the_right_authority_and_the_right_name() {
    let (scratch, ports) = (Scratch::new().unwrap(), Ports::anywhere(1).unwrap());
    let [theirs, ours] = ["server", "client"].map(|it| certificate(scratch.path(), it).unwrap());
    let port = ports.first().to_string();
    let arguments = [
        ["--tls-port", &port],
        ["--tls-cert-file", &theirs],
        ["--tls-key-file", &theirs],
        ["--tls-ca-cert-file", &ours],
    ];
    let server = StoreServer::start_with(arguments.as_flattened()).unwrap();
    let connect = |host: &str, authority: &str| {
        let password = server.password();
        let files = format!("ca={authority}&cert={ours}&key={ours}");
        Connected::to(&format!("rediss://:{password}@{host}:{port}?{files}"))
    };
    connect("127.0.0.1", &ours).fails_with("certificate is refused").await;
    connect("localhost", &theirs).fails_with("hostname mismatch").await;
    connect("127.0.0.1", "/nonexistent").fails_with("cannot read").await;
    let plain = Connected::to(&server.url());
    assert_eq!(connect("127.0.0.1", &theirs).incarnation().await, plain.incarnation().await);
}
