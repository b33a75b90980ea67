//! Runs stock tor on the OpenSSL that is built into Tearless. A hello depends on the library's
//! version and on how it was configured, so no other copy would make a fair comparison.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tearless_lab::StockTor;

/// An executable that is stock tor on our OpenSSL. What it needs is put in `directory`.
pub fn stock_tor(directory: &Path) -> PathBuf {
    let tor = StockTor::find().unwrap().tor().to_owned();
    if runs_on_our_openssl(&tor) {
        return tor;
    }
    let headers = option_env!("TEARLESS_OPENSSL_HEADERS").unwrap_or("/usr/include");
    let archives = ["../lib/libssl.a", "../lib/libcrypto.a"].map(|it| Path::new(headers).join(it));
    let library = directory.join("openssl.so");
    // The two archives have a few objects in common.
    let flags = "-Wl,-Bsymbolic,--allow-multiple-definition,--whole-archive";
    let mut link = Command::new("cc");
    run(link
        .args(["-shared", flags])
        .args(archives)
        .args(["-Wl,--no-whole-archive", "-o"])
        .arg(&library));

    let draft = directory.join("launcher.txt");
    let launcher = directory.join("tor");
    let library = library.display();
    let tor = tor.display();
    fs::write(&draft, format!("#!/bin/sh\nLD_PRELOAD='{library}' exec '{tor}' \"$@\"\n")).unwrap();
    // A file that this process has written may be open in another test's child, and could not run.
    run(Command::new("install").arg(draft).arg(&launcher));
    assert!(runs_on_our_openssl(&launcher), "tor did not take up {library}");
    launcher
}

fn runs_on_our_openssl(tor: &Path) -> bool {
    let ours = openssl::version::version().split(' ').nth(1).unwrap();
    run(Command::new(tor).arg("--version")).contains(&format!("OpenSSL {ours},"))
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
