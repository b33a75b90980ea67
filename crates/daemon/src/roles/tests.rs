//! The torrc's options reach the network and the relay.

use std::sync::Arc;

use tearless_torrc::Config;

use crate::current::Current;

pub(crate) const AUTHORITY: &str = "DirAuthority test orport=5000 no-v2 ipv6=[::1]:5001 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:7000 \
    BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB";

pub(crate) fn accepted(torrc: impl AsRef<str>) -> Arc<Config> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("torrc");
    std::fs::write(&path, torrc.as_ref()).unwrap();
    Current::from_file(&path).config()
}

fn private(lines: &str) -> String {
    format!("{lines}\nTestingTorNetwork 1\n{AUTHORITY}")
}

#[test]
fn num_cpus_sets_the_worker_threads() {
    let workers =
        |torrc: &str| crate::run::runtime(&accepted(torrc)).unwrap().metrics().num_workers();
    assert_eq!(workers("NumCPUs 3"), 3);
    assert_eq!(workers("NumCPUs 0"), workers(""));
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(
        [workers(""), workers(&private("ORPort 127.0.0.1:9001"))],
        [cores.div_ceil(2), cores]
    );
}
