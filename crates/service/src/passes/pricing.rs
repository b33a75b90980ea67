//! What a client must do for passes, and how many it can have (`docs/spec/onion-pass.md`).
//!
//! Nothing here is a group operation, so a request that has not been paid for costs the service
//! little.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rand::{CryptoRng, RngExt};
use tearless_pass::{Refusal, Reply, Request};
use tearless_proto::onion::{Puzzle, Work};

use super::{Earning, PassConfig};

const HOUR: Duration = Duration::from_secs(3600);
/// Issues are counted in steps of this, and are remembered for at least an hour.
const MINUTE: Duration = Duration::from_secs(60);
/// How often the price has doubled when the hour's passes are all gone.
const DOUBLINGS: f64 = 8.0;

/// What one service has issued in the past hour.
#[derive(Default)]
pub(super) struct Demand {
    /// When each minute with an issue began, and its passes.
    minutes: VecDeque<(Instant, u32)>,
}

impl Demand {
    pub(super) fn issued(&mut self, now: Instant) -> u32 {
        self.minutes.retain(|(began, _)| now < *began + MINUTE + HOUR);
        self.minutes.iter().map(|(_, passes)| passes).sum()
    }

    pub(super) fn add(&mut self, count: u32, now: Instant) {
        self.minutes.retain(|(began, _)| now < *began + MINUTE + HOUR);
        match self.minutes.back_mut().filter(|(began, _)| now < *began + MINUTE) {
            Some((_, passes)) => *passes += count,
            None => self.minutes.push_back((now, count)),
        }
    }
}

/// What one circuit has been offered, granted and issued.
#[derive(Default)]
pub(super) struct Account {
    issued: u32,
    /// The passes that the application has granted, and that the client has not yet collected.
    pub(super) granted: u32,
    quote: Option<Quote>,
}

struct Quote {
    id: [u8; 32],
    count: u32,
    effort: u32,
}

/// The state of the whole service, as it bears on one request.
pub(super) struct Pricing<'a> {
    pub(super) config: &'a PassConfig,
    pub(super) demand: &'a mut Demand,
    pub(super) suggested_effort: u32,
    pub(super) now: Instant,
}

impl Pricing<'_> {
    /// A pass costs at least the work that it saves. The price stays near that while demand is
    /// light, and then makes it dear to buy up the hour's passes and leave others none.
    pub(super) fn price(&mut self, count: u32) -> u32 {
        let used = f64::from(self.demand.issued(self.now)) / f64::from(self.config.per_hour);
        let each = f64::from(self.config.price) + f64::from(self.suggested_effort);
        (f64::from(count) * each * (DOUBLINGS * used * used).exp2()) as u32
    }
}

impl Account {
    /// Counts `request` as issued if it has earned that, and otherwise gives the reply to it.
    pub(super) fn settle(
        &mut self,
        request: &Request,
        mut pricing: Pricing<'_>,
        rng: &mut impl CryptoRng,
    ) -> Result<(), Reply> {
        // Whatever comes of this request, the quote has had its one try.
        let quote = self.quote.take();
        let count = request.count() as u32;
        if self.issued + count > pricing.config.per_circuit {
            return Err(Reply::Refused(Refusal::CircuitCap));
        }
        if pricing.demand.issued(pricing.now) + count > pricing.config.per_hour {
            return Err(Reply::Refused(Refusal::HourlyCap));
        }
        match pricing.config.earning {
            Earning::Application if request.is_enquiry() || self.granted < count => {
                return Err(self.approval(pricing.config));
            }
            Earning::Application => self.granted -= count,
            Earning::Work => {
                let effort = pricing.price(count);
                // A quote lapses when the price rises, or a buyer could gather quotes while they
                // are cheap, and pay them all later.
                let stands =
                    |quote: &Quote| count <= quote.count && effort - effort / 5 <= quote.effort;
                let answered = !request.is_enquiry() && !request.answer().is_empty();
                let Some(quote) = quote.filter(|quote| answered && stands(quote)) else {
                    let id = rng.random();
                    self.quote = Some(Quote { id, count, effort });
                    return Err(Reply::Price { effort, quote: id });
                };
                let puzzle = Puzzle::for_passes(quote.id, request.digest(), quote.effort);
                if Work::from_bytes(request.answer())
                    .is_none_or(|work| puzzle.check(&work).is_err())
                {
                    return Err(Reply::Refused(Refusal::BadAnswer));
                }
            }
        }
        self.issued += count;
        pricing.demand.add(count, pricing.now);
        Ok(())
    }

    /// How many more passes the application can grant it.
    pub(super) fn room(&self, config: &PassConfig) -> u32 {
        config.per_circuit.saturating_sub(self.issued + self.granted)
    }

    pub(super) fn approval(&self, config: &PassConfig) -> Reply {
        let granted = self.granted.min(config.per_circuit);
        Reply::Approval { granted: granted.try_into().unwrap_or(u16::MAX) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use tearless_equix::Solver;
    use tearless_pass::{Batch, KeyId, KeyRing, Policy, ServiceId};

    use super::*;

    struct Shop {
        config: PassConfig,
        demand: Demand,
        suggested_effort: u32,
        now: Instant,
    }

    impl Shop {
        fn new(earning: Earning, price: u32) -> Self {
            let config = PassConfig { price, ..PassConfig::new(earning) };
            Self { config, demand: Demand::default(), suggested_effort: 0, now: Instant::now() }
        }

        fn ask(&mut self, account: &mut Account, request: &Request) -> Result<(), Reply> {
            let Self { ref config, ref mut demand, suggested_effort, now } = *self;
            account.settle(
                request,
                Pricing { config, demand, suggested_effort, now },
                &mut rand::rng(),
            )
        }

        fn quote(&mut self, account: &mut Account, count: usize) -> (u32, [u8; 32]) {
            match self.ask(account, &Request::enquiry(KeyId([0; 8]), count)) {
                Err(Reply::Price { effort, quote }) => (effort, quote),
                other => panic!("{other:?}"),
            }
        }
    }

    fn tokens(count: usize) -> Request {
        let service = ServiceId([1; 32]);
        let now = SystemTime::now();
        let rng = &mut rand::rng();
        let mut ring = KeyRing::new(service, Policy::default());
        ring.maintain(now, rng);
        Batch::new(service, &ring.published(now), count, now, rng).unwrap().request()
    }

    fn work((effort, quote): (u32, [u8; 32]), request: &Request) -> [u8; 32] {
        let puzzle = Puzzle::for_passes(quote, request.digest(), effort);
        let solver = &mut Solver::new();
        (0..).find_map(|nonce| puzzle.attempt(solver, nonce)).unwrap().to_bytes()
    }

    const BAD_ANSWER: Result<(), Reply> = Err(Reply::Refused(Refusal::BadAnswer));

    #[test]
    fn work_pays_for_one_batch_once_on_one_circuit() {
        let mut shop = Shop::new(Earning::Work, 1);
        let mut account = Account::default();
        let first = tokens(2);
        let second = tokens(2);
        let work = work(shop.quote(&mut account, 2), &first);
        let paid = first.with_answer(work);

        let mut elsewhere = Account::default();
        shop.quote(&mut elsewhere, 2);
        assert_eq!(shop.ask(&mut elsewhere, &paid), BAD_ANSWER);
        assert_eq!(shop.ask(&mut account, &paid), Ok(()));
        assert!(matches!(shop.ask(&mut account, &paid), Err(Reply::Price { .. })));
        assert_eq!(shop.ask(&mut account, &paid), BAD_ANSWER);
        assert_eq!((account.issued, shop.demand.issued(shop.now)), (2, 2));

        let work = self::work(shop.quote(&mut account, 2), &tokens(2));
        assert_eq!(shop.ask(&mut account, &second.with_answer(work)), BAD_ANSWER);
    }

    #[test]
    fn a_quote_covers_neither_a_larger_batch_nor_a_much_higher_price() {
        let mut shop = Shop::new(Earning::Work, 1);
        let mut account = Account::default();
        for (quoted, suggested_effort) in [(1, 0), (2, 5)] {
            let request = tokens(2);
            let work = work(shop.quote(&mut account, quoted), &request);
            shop.suggested_effort = suggested_effort;
            let reply = shop.ask(&mut account, &request.with_answer(work));
            assert!(matches!(reply, Err(Reply::Price { .. })), "{reply:?}");
        }
    }

    #[test]
    fn the_price_rises_with_demand_and_with_the_suggested_effort_and_falls_within_the_hour() {
        let mut shop = Shop::new(Earning::Work, 30);
        let price = |shop: &mut Shop| shop.quote(&mut Account::default(), 30).0;
        assert_eq!(price(&mut shop), 900);
        shop.suggested_effort = 70;
        assert_eq!(price(&mut shop), 3000);
        shop.demand.add(3000, shop.now);
        assert_eq!(price(&mut shop), 12_000);
        shop.now += HOUR + MINUTE;
        assert_eq!(price(&mut shop), 3000);
    }

    #[test]
    fn only_what_is_granted_is_issued_and_no_grant_passes_the_caps() {
        let mut shop = Shop::new(Earning::Application, 0);
        shop.config.per_hour = 250;
        let mut account = Account::default();
        let request = tokens(50);
        assert_eq!(shop.ask(&mut account, &request), Err(Reply::Approval { granted: 0 }));
        account.granted = 49;
        assert_eq!(shop.ask(&mut account, &request), Err(Reply::Approval { granted: 49 }));

        let batches = |shop: &mut Shop| {
            let mut account = Account { granted: 1000, ..Account::default() };
            let replies = std::iter::repeat_with(|| shop.ask(&mut account, &request));
            replies.enumerate().find_map(|(batches, reply)| Some((batches, reply.err()?))).unwrap()
        };
        let [circuit, hourly] = [Refusal::CircuitCap, Refusal::HourlyCap].map(Reply::Refused);
        assert_eq!([batches(&mut shop), batches(&mut shop)], [(2, circuit.clone()), (2, circuit)]);
        assert_eq!(batches(&mut shop), (1, hourly.clone()));
        shop.now += HOUR;
        assert_eq!(batches(&mut shop), (0, hourly));
        shop.now += MINUTE;
        assert_eq!(batches(&mut shop).0, 2);
    }
}
