//! Runs a test in a process of its own, whose memory and CPU time the kernel limits.

use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};

/// For the whole network: relays, victim and attacker.
pub const MEMORY: usize = 128 << 20;
const CPU_SECONDS: u64 = 120;
const VIRTUAL_TIME: Duration = Duration::from_secs(4 * 3600);
const INSIDE: &str = "TEARLESS_TEST_IS_CAPPED";

/// Call it first in a plain `#[test]`. It starts the binary again, for that test alone.
pub fn capped(test: impl Future<Output = ()>) {
    if std::env::var_os(INSIDE).is_none() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        // Resolving a backtrace would take much of the memory.
        let output = command.env(INSIDE, "1").env("RUST_BACKTRACE", "0").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        print!("{text}");
        return assert!(output.status.success() && text.contains(" 1 passed"), "{}", output.status);
    }
    let limits =
        [(Resource::Data, MEMORY as u64), (Resource::Cpu, CPU_SECONDS), (Resource::Core, 0)];
    for (resource, limit) in limits {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
    }
    let fits = |bytes| std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok();
    assert!(fits(MEMORY / 2) && !fits(MEMORY), "this kernel does not enforce the cap");

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().start_paused(true).build().unwrap();
    runtime.block_on(async { tokio::time::timeout(VIRTUAL_TIME, test).await }).expect("it hung");
}
