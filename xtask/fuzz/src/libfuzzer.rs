//! Runs libFuzzer inside a test, and supplies what it would otherwise take from a sanitizer.
//!
//! The working directory is the target's own, which `cargo xtask fuzz` has set up.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, thread};

use crate::{Harness, corpus};

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
type MallocHook = extern "C" fn(*const c_void, usize);

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, list: *mut *mut *mut c_char, run: Callback) -> c_int;
    fn LLVMFuzzerTestOneInput(data: *const u8, len: usize) -> c_int;
}

static HARNESSES: OnceLock<&[Harness]> = OnceLock::new();
static MALLOC_HOOK: OnceLock<MallocHook> = OnceLock::new();

libfuzzer_sys::fuzz_target!(|input: &[u8]| crate::check(HARNESSES.wait(), input));

/// `arguments` are `--unpack`, `--pack`, or libFuzzer's, perhaps with `--cpu-seconds=N`.
pub(crate) fn run(name: &str, harnesses: &'static [Harness], arguments: &str) {
    match arguments {
        "--unpack" => {
            for (index, input) in crate::starting_inputs(name, harnesses).iter().enumerate() {
                fs::write(format!("corpus/start-{index}"), input).expect("the corpus is writable");
            }
        }
        "--pack" => {
            let files = fs::read_dir("minimal").expect("the corpus has been minimised");
            let inputs = files.flatten().flat_map(|file| fs::read(file.path())).collect();
            let count = corpus::write(name, inputs).expect("the repository is writable");
            eprintln!("{name}: kept {count} inputs");
        }
        _ => {
            HARNESSES.get_or_init(|| harnesses);
            drive(arguments);
        }
    }
}

fn drive(arguments: &str) {
    let seconds = arguments.split(' ').find_map(|word| word.strip_prefix("--cpu-seconds="));
    supervise(seconds.map_or(u64::MAX, |text| text.parse().expect("seconds are a number")));
    // To merge, libFuzzer starts itself again by this name.
    let words = ["./run"].into_iter().chain(arguments.split_whitespace());
    let mut list: Vec<_> = words.flat_map(CString::new).map(CString::into_raw).collect();
    let mut count = list.len() as c_int;
    list.push(std::ptr::null_mut());
    // SAFETY: The list has `count` C strings and a null, and they outlive the call.
    let code =
        unsafe { LLVMFuzzerRunDriver(&mut count, &mut list.as_mut_ptr(), LLVMFuzzerTestOneInput) };
    assert_eq!(code, 0, "libFuzzer failed");
}

/// Ends the run after `seconds` of CPU time, which a busy machine cannot shorten. It also rings
/// libFuzzer's alarm on this thread: the kernel would ring it on the main one, where it is ignored.
fn supervise(seconds: u64) {
    // SAFETY: It has no preconditions.
    let fuzzer = unsafe { libc::pthread_self() } as usize;
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(1));
            let mut used = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: `used` is writable.
            unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut used) };
            let mut signals = vec![libc::SIGALRM];
            if used.tv_sec as u64 >= seconds {
                eprintln!("stat::cpu_seconds: {}", used.tv_sec);
                signals.push(libc::SIGUSR1);
            }
            for signal in signals {
                // SAFETY: That thread lives until libFuzzer ends the process.
                unsafe { libc::pthread_kill(fuzzer as libc::pthread_t, signal) };
            }
        }
    });
}

/// libFuzzer calls this if it exists, and `-malloc_limit_mb` does nothing otherwise.
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_install_malloc_and_free_hooks(
    malloc: MallocHook,
    _free: *const c_void,
) -> c_int {
    MALLOC_HOOK.set(malloc).is_ok().into()
}

/// Shows each size to libFuzzer first.
struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: Every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        MALLOC_HOOK.get().inspect(|hook| hook(std::ptr::null(), layout.size()));
        // SAFETY: The caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: As above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
