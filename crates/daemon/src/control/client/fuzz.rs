//! The fuzzing harness for our own controller, which may have reached an impostor.

use tearless_fuzz::{Harness, Input};

use super::*;

/// Answers with its bytes, whatever it is asked.
struct Impostor(io::Cursor<Vec<u8>>);

impl Read for Impostor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Impostor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(in crate::control) const ANSWERS: Harness = Harness {
    check: |Input(bytes)| {
        let impostor = Impostor(io::Cursor::new(bytes.into()));
        let mut controller = Controller(BufReader::new(Box::new(impostor)));
        let error = controller.challenge(&Cookie::generate()).expect_err("it lacks the cookie");
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    },
    seeds: || {
        tearless_fuzz::texts([
            "250-a\r\n250 AUTHCHALLENGE SERVERHASH=00 SERVERNONCE=01\r\n",
            "515 a\n",
        ])
    },
};
