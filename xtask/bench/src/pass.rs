//! Passes, beside the bare VOPRF and beside Tables I and II and Figure 5 of "Onion Pass: Token-Based
//! Denial-of-Service Protection for Tor Onion Services", by Döpmann, Franck and Tschorsch.
//!
//! Every case runs once in each round, so that a busy machine slows all of them alike. Times are the
//! thread's CPU time, and the median round is reported.

mod issuing;
mod redeeming;
mod without_pass;

use std::path::Path;

use anyhow::{Context, Result};
use tearless_pass::DEFAULT_BATCH;
use voprf::{Ristretto255, VoprfServer};

use crate::report::{Report, Row, Samples};
use issuing::{Issuing, Service, paper};
use redeeming::{ROUNDS, Redeeming};

const BATCH_SIZES: [usize; 14] = [1, 2, 3, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100];

/// Measures everything, and draws Figure 5 as SVG if given a path.
pub fn run(plot: Option<&Path>) -> Result<Report> {
    let service = Service::new();
    let key = service.ring.keys().next().context("the ring has no key")?;
    let memory = redeeming::fill_spent_set(key)?;
    let bare = VoprfServer::<Ristretto255>::new_from_seed(&[2; 32], b"").ok().context("no key")?;

    let mut issuing = BATCH_SIZES.map(Issuing::new);
    let mut redeeming = Redeeming::default();
    let replayed = redeeming::spend_for_replay(&service)?;
    let mut rendezvous = Samples::default();
    let mut shed = Samples::default();
    for _ in 0..ROUNDS {
        for batch in &mut issuing {
            let passes = batch.sample(&service)?;
            if batch.size == DEFAULT_BATCH {
                redeeming.sample(&service, &bare, passes, &replayed)?;
            }
        }
        without_pass::time_rendezvous(&mut rendezvous)?;
        without_pass::time_shedding(&mut shed)?;
    }
    if let Some(path) = plot {
        issuing::draw(path, &issuing).with_context(|| format!("cannot draw {path:?}"))?;
    }

    let Redeeming { present, verify, check, forged, spent, evaluate } = &redeeming;
    let usual = issuing.iter().find(|batch| batch.size == DEFAULT_BATCH).context("no such size")?;
    let beside_voprf = |name, ours: &Samples| {
        Row::new(name, 1000.0 * ours.micros(), 1000.0 * evaluate.micros(), "ns/pass")
    };
    let per_pass = |name, ours: &Samples, paper: f64| Row::new(name, ours.micros(), paper, "µs");
    let per_batch = |name, ours: &Samples, paper: f64| {
        Row::new(name, ours.micros() * DEFAULT_BATCH as f64, paper, "µs/batch")
    };
    let mut rows = vec![
        beside_voprf("check", check),
        beside_voprf("refuse-forged", forged),
        beside_voprf("refuse-spent", spent),
        beside_voprf("shed", &shed),
    ];
    rows.extend(memory);
    rows.extend([
        per_pass("table-1/rendezvous", &rendezvous, paper::RENDEZVOUS),
        per_pass("table-1/validate", check, paper::VALIDATE),
        per_batch("table-2/blind", &usual.blind, paper::BLIND),
        per_batch("table-2/unblind", &usual.unblind, paper::UNBLIND),
        per_pass("table-2/present", present, paper::PRESENT),
        per_batch("table-2/sign", &usual.sign, paper::SIGN),
        per_pass("table-2/verify", verify, paper::VERIFY),
    ]);
    let single = &issuing[0];
    for Issuing { size, sign, unblind, .. } in &issuing {
        let beside_single = |step, ours: &Samples, single: &Samples| {
            Row::new(format!("figure-5/{step}-{size}"), ours.micros(), single.micros(), "µs/token")
        };
        rows.push(beside_single("sign", sign, &single.sign));
        rows.push(beside_single("unblind", unblind, &single.unblind));
    }
    let method = format!(
        "Each time is the thread's CPU time, as the median of {ROUNDS} interleaved rounds, with ten \
         million passes spent and without the write to disk. The baseline of the first four rows \
         is one bare evaluation by the `voprf` crate, and that of the next two is a hash set of \
         nonces. For Tables I and II it is the figure in *Onion Pass*, by Döpmann, Franck and \
         Tschorsch, with batches of {DEFAULT_BATCH}. They used P-256 on another machine, and their \
         rendezvous includes path selection and cell handling, so compare only orders of magnitude."
    );
    Ok(Report { method, rows })
}
