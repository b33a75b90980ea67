//! A wallet as bytes.

use zeroize::Zeroizing;

use super::{Account, Holding, REMEMBERED_KEYS, Wallet};
use crate::reader::{Reader, read_all};
use crate::redeem::Token;
use crate::stored::Format;
use crate::{Pass, PublishedKey, ServiceId, Unreadable};

const FORMAT: Format = Format { name: "tearless-wallet", version: 1 };

/// The most that a service with this many passes takes.
const fn account_len(passes: usize) -> usize {
    33 + 49 * REMEMBERED_KEYS + 64 * passes
}

impl Wallet {
    /// No wallet's encoding is longer.
    pub const MAX_ENCODED_LEN: usize = 64 + Self::MAX_SERVICES * account_len(Self::MAX_PASSES);

    /// The wallet, for storage. It holds secrets, and shows which services were visited.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        let len: usize = self.accounts.iter().map(|account| account_len(account.count())).sum();
        FORMAT.seal(2 + len, |out| {
            out.extend((self.accounts.len() as u16).to_be_bytes());
            for Account { service, holdings } in &self.accounts {
                out.extend(service.0);
                out.push(holdings.len() as u8);
                holdings.iter().for_each(|holding| holding.write(out));
            }
        })
    }

    /// Reads a stored wallet.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let accounts = read_all(FORMAT.open(bytes)?, |reader| {
            let count = reader.u16().filter(|&count| usize::from(count) <= Self::MAX_SERVICES)?;
            (0..count).map(|_| Account::read(reader)).collect()
        });
        Ok(Self { accounts: accounts.ok_or(Unreadable::Damaged)? })
    }
}

impl Account {
    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let service = ServiceId(reader.array()?);
        let account = Self { service, holdings: reader.list(REMEMBERED_KEYS, Holding::read)? };
        (account.count() <= Wallet::MAX_PASSES).then_some(account)
    }
}

impl Holding {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.key.element);
        out.extend(self.key.expires.to_be_bytes());
        out.extend(self.first_seen.to_be_bytes());
        out.push(self.passes.len() as u8);
        for pass in &self.passes {
            out.extend_from_slice(&*pass.token.nonce);
            out.extend_from_slice(&*pass.token.secret);
        }
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let (key, first_seen) = (PublishedKey::new(reader.array()?, reader.u64()?)?, reader.u64()?);
        let passes = reader.list(Wallet::MAX_PASSES, |reader| {
            let token = Token { nonce: reader.array()?.into(), secret: reader.array()?.into() };
            Some(Pass { key: key.id(), token: Box::new(token) })
        })?;
        Some(Self { key, first_seen, passes })
    }
}
