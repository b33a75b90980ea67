//! The fuzzing target for our own commands' arguments and input (`docs/development/fuzzing.md`). No command runs.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use tearless_fuzz::{Harness, Input, texts};

use super::*;
use crate::key::forms::{Key, for_add_onion};
use crate::probe::target::Target;

const ADDRESS: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";

#[test]
fn commands_withstand_the_kept_inputs() {
    tearless_fuzz::run(
        "commands",
        &[ARGUMENTS, TARGET, KEY, PROOF, backup::fuzz::ARCHIVE, backup::fuzz::FILE],
    );
}

/// Arguments with NUL between them.
const ARGUMENTS: Harness = Harness {
    check: |Input(bytes)| {
        thread_local!(static GRAMMAR: RefCell<clap::Command> = described().into());
        let words = bytes.split(|&byte| byte == 0).map(OsStr::from_bytes);
        let words = [OsStr::new("tearless")].into_iter().chain(words);
        if let Ok(found) = GRAMMAR.with_borrow_mut(|it| it.try_get_matches_from_mut(words)) {
            let _command = Cli::from_arg_matches(&found);
        }
    },
    seeds: || {
        fn lines(command: &clap::Command, before: &str) -> Vec<String> {
            let flags = command.get_arguments().filter_map(clap::Arg::get_long);
            let flags = flags.map(|flag| format!("{before}--{flag} 1"));
            let below = command.get_subcommands();
            let below = below.flat_map(|it| lines(it, &format!("{before}{} ", it.get_name())));
            flags.chain(below).chain([format!("{before}1")]).collect()
        }
        let others = [
            format!("probe {ADDRESS} -i 0.5 -t 1e3"),
            "serve unix:/run/a.sock".to_owned(),
            "serve [::1]:80".to_owned(),
            format!("pass rotate {ADDRESS}"),
            "pass grant fc00:dead:beef:4dad::1:2 3".to_owned(),
        ];
        let all = lines(&Cli::command(), "").into_iter().chain(others);
        texts(all.map(|line| line.replace(' ', "\0")))
    },
};

const TARGET: Harness = Harness {
    check: |input| {
        if let Ok(target) = input.text().parse::<Target>() {
            assert_eq!(target.to_string().parse(), Ok(target));
        }
    },
    seeds: || texts([format!("https://a:b@www.{ADDRESS}.onion./c?d#e"), format!("{ADDRESS}:22")]),
};

const KEY: Harness = Harness {
    check: |Input(file)| {
        if let Ok(Key::Secret(key)) = Key::parse(file.to_vec().into()) {
            for form in [&key.to_file()[..], &key.public_file(), for_add_onion(&key).as_bytes()] {
                let again = Key::parse(form.to_vec().into());
                assert_eq!(again.map(|again| again.address()), Ok(key.address()));
            }
        }
    },
    seeds: || {
        let text = format!("250-PrivateKey=ED25519-V3:{}A==\r\n", "B".repeat(85));
        let Ok(Key::Secret(key)) = Key::parse(text.clone().into_bytes().into()) else { panic!() };
        let client = tearless_torrc::key_text::private_line(key.address(), &[1; 32]);
        [text.as_bytes(), &key.to_file(), &key.public_file(), client.as_bytes()]
            .map(Vec::from)
            .into()
    },
};

const PROOF: Harness = Harness {
    check: |input| {
        if let Ok((challenge, solution)) = equix::parse_proof(&input.text()) {
            let _verdict = tearless_equix::verify(&challenge, &solution);
        }
    },
    seeds: || texts([format!("00ff {}\n", "01".repeat(16))]),
};
