//! A wallet as bytes (`docs/reference/files.md`).
//!
//! Version 1 is read but not written. It lacks each service's [`Reason`], and gives for each key the
//! hour in which it was first seen, which is the time of a visit.

use zeroize::Zeroizing;

use super::{Account, Holding, REMEMBERED_KEYS, Reason, Wallet};
use crate::codec::{Format, Reader, read_all};
use crate::published::{HOUR, MAX_LIFE};
use crate::redeem::Token;
use crate::{Pass, PublishedKey, ServiceId, Unreadable};

const FORMAT: Format = Format { name: "tearless-wallet", version: 2 };
const FIRST_FORMAT: Format = Format { version: 1, ..FORMAT };

/// The most that a service with this many passes takes, in either version.
const fn account_len(passes: usize) -> usize {
    34 + 49 * REMEMBERED_KEYS + 64 * passes
}

impl Wallet {
    /// No wallet's encoding is longer.
    pub const MAX_ENCODED_LEN: usize = 64 + Self::MAX_SERVICES * account_len(Self::MAX_PASSES);

    /// The wallet, for storage. It holds secrets, and shows which services were visited.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        let len: usize = self.accounts.iter().map(|account| account_len(account.count())).sum();
        FORMAT.seal(2 + len, |out| {
            out.extend((self.accounts.len() as u16).to_be_bytes());
            for Account { service, reason, holdings } in &self.accounts {
                out.extend(service.0);
                out.push(*reason as u8);
                out.push(holdings.len() as u8);
                holdings.iter().for_each(|holding| holding.write(out));
            }
        })
    }

    /// Reads a stored wallet.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let (contents, format) = match FORMAT.open(bytes) {
            Ok(contents) => (contents, &FORMAT),
            Err(error) => match FIRST_FORMAT.open(bytes) {
                Ok(contents) => (contents, &FIRST_FORMAT),
                Err(Unreadable::Damaged) => return Err(Unreadable::Damaged),
                Err(Unreadable::Later(_)) => return Err(error),
            },
        };
        let accounts = read_all(contents, |reader| {
            let count = reader.u16().filter(|&count| usize::from(count) <= Self::MAX_SERVICES)?;
            (0..count).map(|_| Account::read(reader, format.version)).collect()
        });
        Ok(Self { accounts: accounts.ok_or(Unreadable::Damaged)? })
    }
}

impl Account {
    fn read(reader: &mut Reader<'_>, version: u32) -> Option<Self> {
        let service = ServiceId(reader.array()?);
        let code = if version == 1 { Reason::Inherited as u8 } else { reader.u8()? };
        let reasons = [Reason::Deposited, Reason::Inherited, Reason::Chosen];
        let reason = reasons.into_iter().find(|&reason| reason as u8 == code)?;
        let mut holdings = reader.list(REMEMBERED_KEYS, |reader| Holding::read(reader, version))?;
        holdings.retain(|holding| !holding.only_pins_its_service());
        let account = Self { service, reason, holdings };
        (account.count() <= Wallet::MAX_PASSES).then_some(account)
    }
}

impl Holding {
    /// Version 1 noted keys with any expiry time, and dropped them by when it had first seen them.
    /// Without that time, such a key would keep its service on disk for ever.
    fn only_pins_its_service(&self) -> bool {
        let is_far_off = |seen: u64| self.key.expires.saturating_sub(seen) > MAX_LIFE + HOUR;
        self.passes.is_empty() && self.first_seen.is_some_and(is_far_off)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.key.element);
        out.extend(self.key.expires.to_be_bytes());
        out.push(self.passes.len() as u8);
        for pass in &self.passes {
            out.extend_from_slice(&*pass.token.nonce);
            out.extend_from_slice(&*pass.token.secret);
        }
    }

    fn read(reader: &mut Reader<'_>, version: u32) -> Option<Self> {
        let key = PublishedKey::new(reader.array()?, reader.u64()?)?;
        let first_seen = if version == 1 { Some(reader.u64()?) } else { None };
        let passes = reader.list(Wallet::MAX_PASSES, |reader| {
            let token = Token { nonce: reader.array()?.into(), secret: reader.array()?.into() };
            Some(Pass { key: key.id(), token: Box::new(token) })
        })?;
        Some(Self { key, first_seen, passes })
    }
}
