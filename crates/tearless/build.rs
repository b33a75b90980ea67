//! Tells the tests where the OpenSSL that is built into the program came from, so that they can run
//! stock tor on the very same one.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Ok(headers) = std::env::var("DEP_OPENSSL_INCLUDE") {
        println!("cargo::rustc-env=TEARLESS_OPENSSL_HEADERS={headers}");
    }
}
