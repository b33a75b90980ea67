//! `tearless equix`: check and solve Equi-X challenges, a line at a time.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, anyhow};
use data_encoding::HEXLOWER_PERMISSIVE as HEX;
use serde_json::json;
use tearless_equix::{Error, Solution, Solver};

/// In bytes, with the line's end. The lines for an onion service's challenges have 234.
const MAX_LINE_LEN: u64 = 1 << 20;

/// Check or solve Equi-X, the proof of work of onion services
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print a JSON object for each line or challenge
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Read `CHALLENGE_HEX SOLUTION_HEX` lines, and print `ok` or `bad REASON` for each
    Verify,
    /// Print a `CHALLENGE_HEX SOLUTION_HEX` line for each solution; a challenge may have none
    Solve {
        /// The challenges [default: one on each line of standard input]
        #[arg(value_name = "CHALLENGE_HEX")]
        challenges: Vec<String>,
    },
}

pub fn run(args: Args) -> Result<()> {
    filter(args, io::stdin().lock(), io::stdout().lock())
}

fn filter(Args { action, json }: Args, input: impl BufRead, output: impl Write) -> Result<()> {
    let outcome = match action {
        Action::Verify => verify(lines(input), json, output),
        Action::Solve { challenges } if challenges.is_empty() => {
            let is_blank = |line: &Line| line.as_ref().is_ok_and(|line| line.trim().is_empty());
            solve(lines(input).filter(|line| !line.as_ref().is_ok_and(is_blank)), json, output)
        }
        Action::Solve { challenges } => {
            solve(challenges.into_iter().map(|challenge| Ok(Ok(challenge))), json, output)
        }
    };
    // A reader such as `head` leaves when it has had enough.
    let reader_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(reader_left) => Ok(()),
        outcome => outcome,
    }
}

/// A line's text, or what is wrong with it.
type Line = Result<String, &'static str>;

fn lines(mut input: impl BufRead) -> impl Iterator<Item = Result<Line>> {
    let mut read = move || -> io::Result<Option<Line>> {
        let mut line = Vec::new();
        let len = input.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut line)?;
        if len as u64 == MAX_LINE_LEN && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            return Ok(Some(Err("the line is longer than 1 MiB")));
        }
        Ok((len > 0).then(|| String::from_utf8(line).map_err(|_| "the line is not text")))
    };
    std::iter::from_fn(move || read().context("cannot read standard input").transpose())
}

fn verify(
    lines: impl Iterator<Item = Result<Line>>,
    json: bool,
    mut output: impl Write,
) -> Result<()> {
    for line in lines {
        let reason = match line?.and_then(|line| parse_proof(&line)) {
            Ok((challenge, solution)) => {
                tearless_equix::verify(&challenge, &solution).err().map(|error| name(error).into())
            }
            Err(fault) => Some(format!("input: {fault}")),
        };
        match reason {
            _ if json => writeln!(output, "{}", json!({"ok": reason.is_none(), "reason": reason}))?,
            Some(reason) => writeln!(output, "bad {reason}")?,
            None => writeln!(output, "ok")?,
        }
    }
    Ok(())
}

fn name(error: Error) -> &'static str {
    match error {
        Error::Order => "order",
        Error::Challenge => "challenge",
        Error::PartialSum => "partial_sum",
        Error::FinalSum => "final_sum",
    }
}

/// The challenge may be empty, and then the line starts with its space.
pub fn parse_proof(line: &str) -> Result<(Vec<u8>, Solution), &'static str> {
    let fields = line.trim_end().rsplit_once([' ', '\t']);
    let (challenge, solution) = fields.ok_or("expected CHALLENGE_HEX SOLUTION_HEX")?;
    let solution = HEX.decode(solution.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
    let solution = solution.ok_or("the solution is not 32 hex digits")?;
    Ok((parse_challenge(challenge)?, Solution::from_bytes(solution)))
}

fn parse_challenge(text: &str) -> Result<Vec<u8>, &'static str> {
    HEX.decode(text.trim().as_bytes()).map_err(|_| "the challenge is not pairs of hex digits")
}

fn solve(
    challenges: impl Iterator<Item = Result<Line>>,
    json: bool,
    mut output: impl Write,
) -> Result<()> {
    let mut solver = Solver::new();
    for (number, text) in (1_u64..).zip(challenges) {
        let challenge = text?
            .and_then(|text| parse_challenge(&text))
            .map_err(|fault| anyhow!("cannot solve challenge {number}: {fault}"))?;
        let solutions = solver.solve(&challenge).iter();
        let solutions: Vec<_> = solutions.map(|found| HEX.encode(&found.to_bytes())).collect();
        let challenge = HEX.encode(&challenge);
        if json {
            writeln!(output, "{}", json!({"challenge": challenge, "solutions": solutions}))?;
            continue;
        }
        if solutions.is_empty() {
            let _ = writeln!(io::stderr(), "tearless: challenge {number} has no solution");
        }
        for solution in solutions {
            writeln!(output, "{challenge} {solution}")?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::Value;

    use super::*;

    /// From tor's solver.
    const PROOF: &str = "00 cf8140a5c552c4c1283660bd6c07c6de";

    fn args(words: &[&str]) -> Args {
        let cli = crate::Cli::parse_from(["tearless", "equix"].iter().chain(words));
        let crate::Command::Equix(args) = cli.command else { panic!("another command") };
        args
    }

    fn printed(words: &[&str], input: impl AsRef<[u8]>) -> Result<String> {
        let mut output = Vec::new();
        filter(args(words), input.as_ref(), &mut output)?;
        Ok(String::from_utf8(output)?)
    }

    #[test]
    fn what_solve_prints_passes_verify() {
        let proofs = printed(&["solve", "", "00"], "").unwrap();
        assert!(proofs.starts_with(' ') && proofs.contains(PROOF));
        assert_eq!(printed(&["verify"], &proofs).unwrap(), "ok\n".repeat(proofs.lines().count()));
    }

    #[test]
    fn solve_reads_standard_input_if_given_no_challenge() {
        let from_arguments = printed(&["solve", "00", "ab"], "01\n").unwrap();
        assert_eq!(printed(&["solve"], "00\r\n\n AB").unwrap(), from_arguments);
    }

    #[test]
    fn solve_names_the_challenge_that_it_cannot_read() {
        let error = printed(&["solve", "00", "0"], "").unwrap_err().to_string();
        assert_eq!(error, "cannot solve challenge 2: the challenge is not pairs of hex digits");
    }

    #[test]
    fn verify_answers_every_line_however_bad() {
        let misordered = format!("00 01{:030}", 0);
        let zeros = format!("00 {:032}", 0);
        let odd = format!("0{PROOF}");
        let long = "0".repeat(3 << 20);
        let shouted = format!("  {}\r", PROOF.to_uppercase());
        let cases: [(&[u8], &str); 10] = [
            (misordered.as_bytes(), "bad order"),
            (zeros.as_bytes(), "bad partial_sum"),
            (b" 370c489fb66b59b2df23984bddbc10cf", "bad final_sum"),
            (b"", "bad input: expected CHALLENGE_HEX SOLUTION_HEX"),
            (b"00 cf81", "bad input: the solution is not 32 hex digits"),
            (odd.as_bytes(), "bad input: the challenge is not pairs of hex digits"),
            (b"\xFF \xFE", "bad input: the line is not text"),
            (long.as_bytes(), "bad input: the line is longer than 1 MiB"),
            (shouted.as_bytes(), "ok"),
            (PROOF.as_bytes(), "ok"),
        ];
        let answers = printed(&["verify"], cases.map(|(line, _)| line).join(&b'\n')).unwrap();
        assert_eq!(answers.lines().collect::<Vec<_>>(), cases.map(|(_, answer)| answer));
    }

    #[test]
    fn json_is_one_object_a_line() {
        let objects = |text: String| -> Vec<Value> {
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
        };
        let verdicts = printed(&["verify", "--json"], format!("{PROOF}\n00{PROOF}\n")).unwrap();
        let expected =
            [json!({"ok": true, "reason": null}), json!({"ok": false, "reason": "partial_sum"})];
        assert_eq!(objects(verdicts), expected);

        let [solved] = &objects(printed(&["solve", "--json", "00"], "").unwrap())[..] else {
            panic!("not one object");
        };
        assert_eq!(solved["challenge"], "00");
        assert!(solved["solutions"].as_array().unwrap().contains(&json!(PROOF[3..])));
    }

    #[test]
    fn a_closed_output_ends_either_command_quietly() {
        for words in [&["verify"][..], &["solve", "00"]] {
            let (reader, writer) = io::pipe().unwrap();
            drop(reader);
            assert!(filter(args(words), PROOF.as_bytes(), writer).is_ok());
        }
    }
}
