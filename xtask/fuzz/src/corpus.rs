//! The inputs that are kept for a target: one gzip file, in which each follows its two-byte length.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::Input;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("corpus/{name}.gz"))
}

/// A new target has none.
pub(crate) fn read(name: &str) -> Vec<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path(name))
        .and_then(|file| flate2::read::GzDecoder::new(file).read_to_end(&mut bytes));
    if let Err(error) = read {
        assert!(error.kind() == ErrorKind::NotFound, "cannot read {:?}: {error}", path(name));
    }
    Input(&bytes).chunks().map(Vec::from).collect()
}

/// Keeps as many of `inputs` as fit, the shortest first, and returns how many that is.
#[cfg(feature = "libfuzzer")]
pub(crate) fn write(name: &str, mut inputs: Vec<Vec<u8>>) -> std::io::Result<usize> {
    use std::io::Write;

    const MAX_BYTES: usize = 32 * 1024;
    inputs.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    loop {
        // Like inputs side by side compress best.
        let mut sorted: Vec<_> = inputs.iter().collect();
        sorted.sort();
        let mut file = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        sorted.into_iter().try_for_each(|input| file.write_all(&crate::chunk(input)))?;
        let file = file.finish()?;
        if file.len() <= MAX_BYTES {
            return std::fs::write(path(name), file).map(|()| inputs.len());
        }
        inputs.truncate(inputs.len() * 49 / 50);
    }
}
