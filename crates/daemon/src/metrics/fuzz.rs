//! The fuzzing harness for requests to the metrics port.

use tearless_fuzz::Harness;

use super::judge;

pub(crate) const REQUEST: Harness = Harness {
    check: |mut input| {
        let [is_local] = input.flags();
        let cut = input.u8();
        let bytes = input.0;
        let verdict = judge(bytes, is_local);
        let early = judge(&bytes[..bytes.len().saturating_sub(cut.into())], is_local);
        assert!(early.is_none() || early == verdict);
        assert!(verdict != Some(Ok(())) || String::from_utf8_lossy(bytes).contains("GET /metrics"));
    },
    seeds: || {
        let request = |host| format!("\x01\x01GET /metrics?a HTTP/1.1\r\nHost: {host}:1\r\n\r\n");
        tearless_fuzz::texts(["localhost", "[::1]", "127.0.0.1", "a.example"].map(request))
    },
};
