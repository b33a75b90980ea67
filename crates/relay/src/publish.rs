//! The relay's descriptor (<https://spec.torproject.org/dir-spec/server-descriptor-format.html>),
//! and its upload to the authorities.

use std::time::{Duration, SystemTime};

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use digest::Digest;
use futures::future::join_all;
use tearless_channel::{Error, http};
use tearless_circuits::NetworkChange;
use tearless_host::{Backoff, Bandwidth, key_rng, off_reactor};
use tearless_proto::Target;
use tearless_proto::certified::RelayCertificate;
use tearless_proto::document::{object, time, with_object};
use tearless_proto::link::certify;
use tokio::time::{Instant, timeout};
use tor_cert::{CertType, CertifiedKey, Ed25519Cert};
use tor_llcrypto::d::{Sha1, Sha256};
use tor_llcrypto::pk::ed25519::Keypair;

use crate::RelayContext;

pub(crate) const PROTOCOLS: &str = "Cons=1-2 Desc=1-4 DirCache=1-2 FlowCtrl=1-2 HSDir=2 HSIntro=4-5 HSRend=1-2 \
    Link=4-5 LinkAuth=3 Microdesc=1-3 Padding=2 Relay=2-6";
/// Authorities drop a descriptor after a day.
const RENEWAL: Duration = Duration::from_secs(18 * 3600);
const CERTIFICATE_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
/// Longer than the descriptor, and then the last consensus that lists it, can be in use.
const KEM_CERTIFICATE_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
/// How often we look whether a key is due, or the consensus lacks us.
const CHECK_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// What tor announces when it has no limit.
const UNLIMITED: Bandwidth = Bandwidth { rate: 1 << 30, burst: 1 << 30 };

/// Renews the keys when they are due, and uploads a new descriptor whenever the last is outdated or
/// the consensus lacks the relay.
pub(crate) async fn keep_current(relay: &RelayContext) {
    let started = Instant::now();
    let mut changes = relay.network.changes();
    let mut published: Option<(Instant, [u8; 32])> = None;
    loop {
        let renew = |params: &_| relay.keys.renew(&relay.config, params, relay.network.now());
        if let Err(error) = off_reactor(|| relay.with_params(renew)) {
            tracing::warn!("Cannot renew the relay's keys. {error}");
        }
        let onion_key = *relay.keys.onion().current_ntor().public();
        let unlisted = relay
            .network
            .directory()
            .usable_view()
            .is_none_or(|view| view.has_dropped(&relay.keys.identity.public));
        let outdated =
            published.is_none_or(|(at, key)| key != onion_key || at.elapsed() >= RENEWAL);
        if (outdated || unlisted)
            && relay.config.authority.is_none()
            && let Some(texts) = descriptors(relay, started.elapsed())
        {
            relay.directory.set_own_descriptor(&texts[0]);
            let servers = &relay.network.config().authorities.servers;
            let uploads =
                servers.iter().map(|server| timeout(CHECK_INTERVAL, offer(relay, server, &texts)));
            let accepted =
                join_all(uploads).await.into_iter().filter(|result| *result == Ok(true)).count();
            // With a majority the relay is listed; the others fetch its descriptor from them.
            if 2 * accepted > servers.len() {
                published = Some((Instant::now(), onion_key));
            }
            if outdated && accepted == 0 {
                tracing::warn!(
                    "No authority took the relay's descriptor. If they can be reached, check the \
                     clock, and that keys/ still has every identity key that they have seen."
                );
            } else if outdated {
                tracing::info!(
                    "{accepted} of {} authorities took the relay's descriptor.",
                    servers.len()
                );
            }
        }
        if timeout(CHECK_INTERVAL, changes.next()).await == Ok(NetworkChange::ClockJumped) {
            published = None;
        }
    }
}

/// The descriptor with a TAP onion key and without, first in the form that the consensus asks for.
///
/// Nothing uses that key. Authorities of tor 0.4.9.11 refuse a descriptor without it, and later
/// ones are to refuse a descriptor with it
/// (<https://spec.torproject.org/proposals/350-remove-tap.html>).
fn descriptors(relay: &RelayContext, uptime: Duration) -> Option<[String; 2]> {
    let wants_tap_key =
        relay.with_params(|params| params.get("publish-dummy-tap-key", 1, 0..=1)) == 1;
    let now = relay.network.now();
    Some([
        descriptor(relay, wants_tap_key, uptime, now)?,
        descriptor(relay, !wants_tap_key, uptime, now)?,
    ])
}

/// Uploads one form of the descriptor after another, and returns whether the authority took any.
async fn offer(relay: &RelayContext, authority: &Target, texts: &[String]) -> bool {
    for text in texts {
        if upload(relay, authority, text).await {
            return true;
        }
    }
    false
}

/// Tries until the authority answers, and returns whether it said yes.
async fn upload(relay: &RelayContext, authority: &Target, text: &str) -> bool {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
    loop {
        let attempt = async {
            http::post(&relay.network.circuit_to_authority(authority).await?, "/tor/", text).await
        };
        match attempt.await {
            Ok(()) => return true,
            Err(Error::Status(400)) => return false,
            Err(error) => {
                tracing::debug!("An authority did not take the relay's descriptor: {error}.")
            }
        }
        backoff.wait().await;
    }
}

/// The signed descriptor, or `None` if a key cannot sign.
fn descriptor(
    relay: &RelayContext,
    has_tap_key: bool,
    uptime: Duration,
    now: SystemTime,
) -> Option<String> {
    let config = &relay.config;
    let identity = &relay.keys.identity;
    let onion = relay.keys.onion();
    let (address, others) = config.advertise.split_first()?;
    let Bandwidth { rate, burst } = relay.network.config().bandwidth.unwrap_or(UNLIMITED);
    let master = identity.ed25519.public();
    let expires = now + CERTIFICATE_LIFE;

    let signing = Keypair::generate(&mut key_rng());
    let subject = CertifiedKey::Ed25519(signing.verifying_key().into());
    let identity_cert = certify(CertType::IDENTITY_V_SIGNING, subject, &identity.ed25519, expires)?;
    // Cross-certificates prove that the onion keys are ours, and not copied from another relay.
    let sign = onion.sign_bit;
    let mut ntor_cert = Ed25519Cert::builder();
    ntor_cert
        .cert_type(CertType::NTOR_CC_IDENTITY)
        .expiration(expires)
        .cert_key(CertifiedKey::Ed25519(master.into()));
    let ntor_cert = ntor_cert.encode_and_sign(&onion.signer).ok()?;

    let fingerprint: Vec<_> =
        identity.public.rsa.chunks(2).map(|pair| HEXUPPER.encode(pair)).collect();
    let mut lines = vec![
        format!("router {} {} {} 0 0", config.nickname, address.ip(), address.port()),
        with_object("identity-ed25519", "ED25519 CERT", &identity_cert),
        format!("master-key-ed25519 {}", BASE64_NOPAD.encode(master.as_bytes())),
    ];
    lines.extend(
        others.iter().find(|other| other.is_ipv6()).map(|other| format!("or-address {other}")),
    );
    lines.extend([
        format!("platform Tearless {}", env!("CARGO_PKG_VERSION")),
        format!("proto {PROTOCOLS}{}", if relay.upgrades() { " PqUpgrade=1" } else { "" }),
        format!("published {}", time(now)),
        format!("fingerprint {}", fingerprint.join(" ")),
        format!("uptime {}", uptime.as_secs()),
        format!("bandwidth {} {} 0", rate.min(UNLIMITED.rate), burst.min(UNLIMITED.burst)),
        with_object("signing-key", "RSA PUBLIC KEY", &identity.rsa.to_public_key().to_der()),
        with_object(&format!("ntor-onion-key-crosscert {sign}"), "ED25519 CERT", &ntor_cert),
        "hidden-service-dir".into(),
    ]);
    if has_tap_key {
        let tap_cert =
            identity.tap.sign(&[&identity.public.rsa[..], master.as_bytes()].concat()).ok()?;
        lines.push(with_object(
            "onion-key",
            "RSA PUBLIC KEY",
            &identity.tap.to_public_key().to_der(),
        ));
        lines.push(with_object("onion-key-crosscert", "CROSSCERT", &tap_cert));
    }
    // A line break in it would let the text become items of the descriptor.
    lines.extend(
        config
            .contact
            .iter()
            .map(|text| format!("contact {}", text.replace(char::is_control, " "))),
    );
    lines.extend([
        format!("ntor-onion-key {}", BASE64_NOPAD.encode(onion.current_ntor().public())),
        "reject *:*".into(),
        "tunnelled-dir-server".into(),
    ]);
    let mut text = lines.join("\n") + "\n";
    if relay.upgrades() {
        let kem = onion.current_kem();
        let life = now..now + KEM_CERTIFICATE_LIFE;
        let certificate =
            RelayCertificate::sign(&identity.public, kem, life, &text, &identity.ml_dsa)?;
        text += &format!("{}\n", certificate.item());
    }
    text += "router-sig-ed25519 ";
    let digest = Sha256::new_with_prefix("Tor router descriptor signature v1")
        .chain_update(&text)
        .finalize();
    text +=
        &format!("{}\nrouter-signature\n", BASE64_NOPAD.encode(&signing.sign(&digest).to_bytes()));
    let signature = identity.rsa.sign(&Sha1::digest(&text)).ok()?;
    Some(format!("{text}{}\n", object("SIGNATURE", &signature)))
}
