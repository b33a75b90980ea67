//! The figures of Tujner, Rooijakkers, van Heesch and Önen, under our names for the schemes.
//!
//! Their Kyber512 is the second-round submission that became ML-KEM-512.

/// The clock that section 4.1 states.
const CYCLES_PER_SECOND: f64 = 2_399_753_472.0;

fn micros(cycles: u32) -> f64 {
    f64::from(cycles) / CYCLES_PER_SECOND * 1e6
}

/// Table 3: the bytes of a public key, a private key and a ciphertext.
///
/// For RSA's keys the paper gives these as upper bounds.
pub(super) fn sizes(scheme: &str) -> Option<[f64; 3]> {
    let bytes: [u32; 3] = match scheme {
        "RSA-1024" => [128, 128, 128],
        "RSA-2048" => [256, 256, 256],
        "FrodoKEM-640-AES" | "FrodoKEM-640-SHAKE" => [9616, 19888, 9720],
        "ML-KEM-512" => [800, 1632, 736],
        "NTRU-HPS-2048-509" => [699, 935, 699],
        _ => return None,
    };
    Some(bytes.map(f64::from))
}

/// Table 4: the microseconds to generate a key, to encapsulate and to decapsulate.
pub(super) fn times(scheme: &str) -> Option<[f64; 3]> {
    let cycles = match scheme {
        "RSA-1024" => [61_568_194, 410_402, 2_078_161],
        "RSA-2048" => [266_140_623, 730_570, 5_718_858],
        "ML-KEM-512" => [152_973, 170_856, 195_106],
        "NTRU-HPS-2048-509" => [27_632_969, 636_263, 1_609_748],
        _ => return None,
    };
    Some(cycles.map(micros))
}

/// Table 5: the microseconds to wrap, to remove one layer and in total; then bytes and cells.
pub(super) fn circuit(protocol: &str) -> Option<[f64; 5]> {
    let (cycles, bytes, cells) = match protocol {
        "SO/RSA-2048" => ([5_131_765, 13_714_147, 46_274_206], 1223.0, 3.0),
        "QSO/ML-KEM-512" => ([1_371_999, 917_080, 4_123_240], 3248.0, 7.0),
        "QSO/NTRU-HPS-2048-509" => ([2_803_358, 4_149_134, 15_250_759], 3099.0, 7.0),
        "HSO/ML-KEM-512" => ([6_188_037, 15_734_659, 53_392_015], 5774.0, 12.0),
        "HSO/NTRU-HPS-2048-509" => ([7_517_316, 18_977_229, 64_449_002], 5550.0, 11.0),
        _ => return None,
    };
    let [wrap, remove, total] = cycles.map(micros);
    Some([wrap, remove, total, bytes, cells])
}
