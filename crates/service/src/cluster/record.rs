//! What a member tells the others every few seconds (`docs/spec/cluster.md`, "Records").

use tearless_pass::KeyId;
use tearless_proto::LinkSpecifiers;
use tearless_proto::onion::{IntroductionPoint, ServiceCapabilities};
use zeroize::Zeroizing;

use super::status::MemberHealth;
use super::store::MAX_RECORD_LEN;
use crate::limit::LimitKind;

pub(crate) type MemberId = [u8; 8];
pub(super) type EpochId = [u8; 8];
/// A keyed hash of the store's incarnation.
pub(super) type Incarnation = [u8; 16];

/// The kinds of health that a member can report, by their numbers.
const HEALTH: [MemberHealth; 4] = [
    MemberHealth::Serving,
    MemberHealth::NoPoints,
    MemberHealth::BackendDown,
    MemberHealth::Draining,
];

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Record {
    pub(crate) presence: Presence,
    pub(crate) report: Report,
    pub(crate) epoch: Epoch,
    /// The last few epochs whose records it knows the store to have lost.
    pub(crate) voided: Vec<EpochId>,
}

/// Shows that a member is alive now.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Presence {
    pub(crate) id: MemberId,
    /// Counts its records.
    pub(crate) beat: u64,
    /// Its place in the order of joining.
    pub(crate) seniority: u32,
    /// The latest beat that it has read of each other member.
    pub(crate) echoes: Vec<(MemberId, u64)>,
}

/// What a member offers, and how it is doing.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Report {
    pub(crate) health: MemberHealth,
    pub(crate) can_publish: bool,
    pub(crate) is_publishing: bool,
    /// Whether it admits only authorised clients.
    pub(crate) is_private: bool,
    /// A digest of the settings that all points in one descriptor must share.
    pub(crate) terms: [u8; 16],
    /// Its ports at which no backend answers.
    pub(crate) failed_ports: u32,
    pub(crate) effort: u32,
    pub(crate) open_circuits: u32,
    pub(crate) queued: u32,
    pub(crate) launched: u64,
    pub(crate) passes_issued: u64,
    pub(crate) limit: Option<LimitKind>,
    /// The current time period is first.
    pub(crate) periods: Vec<PeriodReport>,
    /// Every point that a visitor may know of, whether or not descriptors still list it.
    pub(crate) open_points: Vec<OpenPoint>,
    /// The public keys of the clients that it has revoked most lately.
    pub(crate) revoked: Vec<[u8; 32]>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct PeriodReport {
    pub(crate) number: u64,
    /// The seconds that a revision counter would encrypt now, by its clock.
    pub(crate) by_clock: u64,
    /// The most seconds in any descriptor of the cluster that it knows of.
    pub(crate) signed: u64,
    pub(crate) offer: ServiceCapabilities,
    pub(crate) points: Vec<IntroductionPoint>,
    /// From a publisher: how many directories have each point, which is named by the start of its
    /// authentication key.
    pub(crate) held: Vec<([u8; 4], u8)>,
}

/// What it takes to close an introduction point. Its requests cannot be read with this.
#[derive(Clone, PartialEq)]
pub(crate) struct OpenPoint {
    pub(crate) name: PointName,
    pub(crate) auth_seed: Zeroizing<[u8; 32]>,
}

/// Tells one introduction point from another, and holds no secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PointName {
    /// The RSA identity of its relay.
    pub(crate) relay: [u8; 20],
    /// The start of its authentication key.
    pub(crate) key: [u8; 4],
}

/// The seeds and pass keys whose use one incarnation of the store records.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Epoch {
    pub(super) id: EpochId,
    /// The seeds, and the names of the sets, follow from this.
    pub(super) secret: Zeroizing<[u8; 32]>,
    /// Seconds since 1970.
    pub(super) created: u64,
    /// The seconds since then, by timers that do not follow the time of day.
    pub(super) age: u64,
    /// `None` in the epoch that a machine starts with, which is its own alone.
    pub(super) incarnation: Option<Incarnation>,
    /// How many seeds were replaced early, for being full.
    pub(super) skipped_seeds: u32,
    /// Counts the changes to `ring`.
    pub(super) version: u32,
    /// The pass keys, as a `KeyRing` encodes them, or nothing.
    pub(super) ring: Zeroizing<Vec<u8>>,
    /// The passes that the newest key has issued.
    pub(super) issued: u64,
    /// The most spent passes that the store has been seen to hold under each key.
    pub(super) spent: Vec<(KeyId, u64)>,
}

struct Writer(Zeroizing<Vec<u8>>);

impl Writer {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend(bytes.as_ref());
        self
    }

    fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        self.put(number.into().to_be_bytes())
    }

    fn list<T>(
        &mut self,
        items: &[T],
        write: impl for<'a> Fn(&'a mut Self, &T) -> &'a mut Self,
    ) -> &mut Self {
        self.put((items.len() as u16).to_be_bytes());
        items.iter().fold(self, write)
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put((bytes.len() as u16).to_be_bytes()).put(bytes)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn flag(&mut self) -> Option<bool> {
        self.byte().map(|byte| byte != 0)
    }

    fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        u64::from_be_bytes(self.array()?).try_into().ok()
    }

    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..u16::from_be_bytes(self.array()?)).map(|_| read(self)).collect()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = usize::from(u16::from_be_bytes(self.array()?));
        self.0.split_off(..len)
    }
}

impl Record {
    pub(crate) fn encode(&self) -> Zeroizing<Vec<u8>> {
        // A buffer that grew would leave copies of the keys behind.
        let mut out = Writer(Vec::with_capacity(MAX_RECORD_LEN).into());
        let Presence { id, beat, seniority, echoes } = &self.presence;
        out.put(id).number(*beat).number(*seniority);
        out.list(echoes, |out, (id, beat)| out.put(id).number(*beat));
        self.report.write(&mut out);
        self.epoch.write(&mut out);
        out.list(&self.voided, |out, id| out.put(id));
        out.0
    }

    /// What follows the record is ignored: it is padding, or fields of a later version.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let input = &mut Reader(bytes);
        Some(Self {
            presence: Presence {
                id: input.array()?,
                beat: input.number()?,
                seniority: input.number()?,
                echoes: input.list(|input| Some((input.array()?, input.number()?)))?,
            },
            report: Report::read(input)?,
            epoch: Epoch::read(input)?,
            voided: input.list(Reader::array)?,
        })
    }
}

impl Report {
    pub(crate) fn period(&self, number: u64) -> Option<&PeriodReport> {
        self.periods.iter().find(|period| period.number == number)
    }

    /// Its introduction points for the current time period.
    pub(crate) fn point_count(&self) -> usize {
        self.periods.first().map_or(0, |period| period.points.len())
    }

    fn write(&self, out: &mut Writer) {
        let health = HEALTH.iter().position(|health| *health == self.health).unwrap_or(1);
        out.put([
            health as u8,
            self.can_publish.into(),
            self.is_publishing.into(),
            self.is_private.into(),
        ]);
        out.put(self.terms).number(self.failed_ports).number(self.effort);
        out.number(self.open_circuits).number(self.queued);
        out.number(self.launched).number(self.passes_issued);
        let limit = LimitKind::ALL.iter().position(|kind| Some(*kind) == self.limit);
        out.put([limit.map_or(u8::MAX, |index| index as u8)]);
        out.list(&self.periods, |out, period| period.write(out));
        out.list(&self.revoked, |out, key| out.put(key));
        out.list(&self.open_points, |out, OpenPoint { name, auth_seed }| {
            out.put(name.relay).put(name.key).put(&auth_seed[..])
        });
    }

    fn read(input: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            health: *HEALTH.get(usize::from(input.byte()?))?,
            can_publish: input.flag()?,
            is_publishing: input.flag()?,
            is_private: input.flag()?,
            terms: input.array()?,
            failed_ports: input.number()?,
            effort: input.number()?,
            open_circuits: input.number()?,
            queued: input.number()?,
            launched: input.number()?,
            passes_issued: input.number()?,
            limit: LimitKind::ALL.get(usize::from(input.byte()?)).copied(),
            periods: input.list(PeriodReport::read)?,
            revoked: input.list(Reader::array)?,
            open_points: input.list(|input| {
                let name = PointName { relay: input.array()?, key: input.array()? };
                Some(OpenPoint { name, auth_seed: Zeroizing::new(input.array()?) })
            })?,
        })
    }
}

/// How a record names the point with this authentication key.
pub(crate) fn short_name(&[a, b, c, d, ..]: &[u8; 32]) -> [u8; 4] {
    [a, b, c, d]
}

impl PeriodReport {
    fn write<'a>(&self, out: &'a mut Writer) -> &'a mut Writer {
        let ServiceCapabilities { sendme_increment, cgo, post_quantum } = self.offer;
        out.number(self.number).number(self.by_clock).number(self.signed);
        out.put([sendme_increment.unwrap_or(0), cgo.into(), post_quantum.into()]);
        out.list(&self.points, |out, point| {
            out.bytes(point.specifiers.as_bytes()).put(point.onion_key);
            out.put(point.auth_key).put(point.encryption_key)
        });
        out.list(&self.held, |out, (point, count)| out.put(point).put([*count]))
    }

    fn read(input: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            number: input.number()?,
            by_clock: input.number()?,
            signed: input.number()?,
            offer: ServiceCapabilities {
                sendme_increment: Some(input.byte()?).filter(|&cells| cells != 0),
                cgo: input.flag()?,
                post_quantum: input.flag()?,
            },
            points: input.list(|input| {
                Some(IntroductionPoint {
                    specifiers: LinkSpecifiers::parse(input.bytes()?).ok()?,
                    onion_key: input.array()?,
                    auth_key: input.array()?,
                    encryption_key: input.array()?,
                })
            })?,
            held: input.list(|input| Some((input.array()?, input.byte()?)))?,
        })
    }
}

impl Epoch {
    /// Whether it has the same seeds and pass keys as `other`.
    pub(crate) fn has_keys_of(&self, other: &Self) -> bool {
        let keys = |epoch: &Self| (epoch.id, epoch.skipped_seeds, epoch.version);
        keys(self) == keys(other)
    }

    fn write(&self, out: &mut Writer) {
        out.put(self.id).put(&self.secret[..]).number(self.created).number(self.age);
        out.put([u8::from(self.incarnation.is_some())]).put(self.incarnation.unwrap_or_default());
        out.number(self.skipped_seeds).number(self.version).bytes(&self.ring).number(self.issued);
        out.list(&self.spent, |out, (key, count)| out.put(key.0).number(*count));
    }

    fn read(input: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            id: input.array()?,
            secret: Zeroizing::new(input.array()?),
            created: input.number()?,
            age: input.number()?,
            incarnation: input.flag()?.then_some(input.array()?),
            skipped_seeds: input.number()?,
            version: input.number()?,
            ring: Zeroizing::new(input.bytes()?.to_vec()),
            issued: input.number()?,
            spent: input.list(|input| Some((KeyId(input.array()?), input.number()?)))?,
        })
    }
}
