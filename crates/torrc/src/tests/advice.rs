//! The advice in each message about a torrc or a command line mends the fault when it is followed.

use std::fs;
use std::path::Path;

use super::{load, load_layers};
use crate::{Config, HashedPassword, Report};

/// A torrc, words of the advice that it gets, and a torrc for each way of following that. A `|` ends
/// a line, and [`expand`] knows the words in capitals.
#[rustfmt::skip]
const TORRCS: &[(&str, &str, &[&str])] = &[
    ("SockPort 9050", "did you mean SocksPort?", &["SocksPort 9050"]),
    ("SocksPort=9050", "put only a space", &["SocksPort 9050"]),
    ("Remember this", "start the line with #", &["# Remember this"]),
    ("MaxCircuitDirt 600", "write the name in full", &["MaxCircuitDirtiness 600"]),
    ("ContactInfo \"a\" b", "put the whole value in quotes", &["ContactInfo \"a b\""]),
    ("ContactInfo \"a", "add it on the same line", &["ContactInfo \"a\""]),
    ("ContactInfo \"a”", "retype it as", &["ContactInfo \"a\""]),
    ("ContactInfo \"a\\000\"", "remove that escape", &["ContactInfo \"a\""]),
    ("ContactInfo \"C:\\q\"", "for a backslash itself", &["ContactInfo \"C:\\\\q\""]),
    ("SafeSocks “1”", "retype them as straight ones", &["SafeSocks \"1\""]),
    ("SocksPort\u{a0}9050", "retype it with plain spaces", &["SocksPort 9050"]),
    ("Log info–warn stdout", "retype it with plain hyphens", &["Log info-warn stdout"]),
    ("%include /absent/file", "check the path", &["%include /dev/null"]),
    ("SocksTimeout soon", "write a number and seconds, minutes, hours, days or weeks", &[
        "SocksTimeout 2 seconds",
        "SocksTimeout 2 minutes",
        "SocksTimeout 2 hours",
        "SocksTimeout 2 days",
        "SocksTimeout 2 weeks",
    ]),
    ("BandwidthRate lots", "write a number and bytes, KB, MB, GB or Mbits", &[
        "BandwidthRate 1 bytes",
        "BandwidthRate 1 KB",
        "BandwidthRate 1 MB",
        "BandwidthRate 1 GB",
        "BandwidthRate 1 Mbits",
    ]),
    ("BandwidthRate 0", "remove the line", &[""]),
    ("BandwidthRate 2 MB|BandwidthBurst 1 MB", "raise it, or lower that",
        &["BandwidthRate 2 MB|BandwidthBurst 2 MB", "BandwidthRate 1 MB|BandwidthBurst 1 MB"]),
    ("User nobody-at-all", "or name another", &["User root"]),
    ("AccountingMax 1 GB", "remove it if you accept that", &[""]),
    ("AllowDotExit 1", "remove it", &[""]),
    ("NATDPort 9040", "send its applications to a SocksPort", &["SocksPort 9040"]),
    ("DormantClientTimeout 1 minute", "at least 10 minutes", &["DormantClientTimeout 10 minutes"]),
    ("Log stdout", "write, for example, Log notice stdout", &["Log notice stdout"]),
    ("Log err-notice stdout", "write notice-err", &["Log notice-err stdout"]),
    ("Log notice stdout stderr", "use one Log line each", &["Log notice stdout|Log notice stderr"]),
    ("SocksPort 127.0.0.1", "write ADDRESS:PORT, or [ADDRESS]:PORT",
        &["SocksPort 127.0.0.1:9050", "SocksPort [::1]:9050"]),
    ("SocksPort 9050 IsolateAll", "correct or remove it", &["SocksPort 9050 IsolateDestAddr", "SocksPort 9050"]),
    ("SocksPort unix:/LONG", "shorten it", &["SocksPort unix:/short"]),
    ("SocksPort 9050|SocksPort 9050", "remove one", &["SocksPort 9050"]),
    ("MetricsPort 9050|MetricsPort 9050", "remove one", &["MetricsPort 9050"]),
    ("SocksPort 0|SocksPort 9050", "remove one", &["SocksPort 0", "SocksPort 9050"]),
    ("SocksPort 9050 SessionGroup=1 SessionGroup=2", "remove one", &["SocksPort 9050 SessionGroup=1"]),
    ("SocksPort 0.0.0.0:9050", "listen on 127.0.0.1, or limit access with SocksPolicy",
        &["SocksPort 127.0.0.1:9050", "SocksPort 0.0.0.0:9050|SocksPolicy accept 10.0.0.0/8, reject *"]),
    ("SocksPort [::]:9050|SocksPolicy accept 10.0.0.0/8, reject *4", "limit access with SocksPolicy",
        &["SocksPort [::]:9050|SocksPolicy accept 10.0.0.0/8, reject *"]),
    ("MetricsPort 0.0.0.0:9035|MetricsPortPolicy accept *", "listen on 127.0.0.1, or accept only your collector",
        &["MetricsPort 127.0.0.1:9035", "MetricsPort 0.0.0.0:9035|MetricsPortPolicy accept 10.0.0.5"]),
    ("SocksPolicy accept6 10.0.0.0/8", "drop the 6", &["SocksPolicy accept 10.0.0.0/8"]),
    ("SocksPort 9050 NoIPv4Traffic NoIPv6Traffic NoOnionTraffic", "allow one",
        &["SocksPort 9050 NoIPv4Traffic NoIPv6Traffic"]),
    ("SocksPort 9050 KeepAliveIsolateSOCKSAuth NoIsolateSOCKSAuth", "remove one",
        &["SocksPort 9050 KeepAliveIsolateSOCKSAuth", "SocksPort 9050 NoIsolateSOCKSAuth"]),
    ("DNSPort unix:/dns", "give a port", &["DNSPort 5353"]),
    ("DNSPort 5353 OnionTrafficOnly", "remove them", &["DNSPort 5353"]),
    ("TransProxyType TPROXY", "remove the line", &[""]),
    ("VirtualAddrNetworkIPv4 10.0.0.0/24", "make it a /16 or larger", &["VirtualAddrNetworkIPv4 10.0.0.0/16"]),
    ("VirtualAddrNetworkIPv6 [fc00::]/120", "make it a /104 or larger", &["VirtualAddrNetworkIPv6 [fc00::]/104"]),
    ("MapAddress a.example", "give two hosts", &["MapAddress a.example b.example"]),
    ("ControlPort 9051", "set CookieAuthentication 1 or HashedControlPassword",
        &["ControlPort 9051|CookieAuthentication 1", "ControlPort 9051|HashedControlPassword HASH"]),
    ("ControlPort 0.0.0.0:9051", "listen on 127.0.0.1, or set",
        &["ControlPort 127.0.0.1:9051", "ControlPort 0.0.0.0:9051|CookieAuthentication 1"]),
    ("ControlPort 0.0.0.0:9051|CookieAuthentication 1", "not encrypted; listen on 127.0.0.1",
        &["ControlPort 127.0.0.1:9051|CookieAuthentication 1"]),
    ("ControlPort 9051|ControlPort 9051", "remove one", &["ControlPort 9051"]),
    ("ControlPort 0|ControlPort 9051", "remove one", &["ControlPort 0", "ControlPort 9051"]),
    ("HashedControlPassword sesame", "make one with tearless --hash-password", &["HashedControlPassword HASH"]),
    ("OutboundBindAddress 10.0.0.1:1", "give one without a port", &["OutboundBindAddress 10.0.0.1"]),
    ("OutboundBindAddress 10.0.0.1|OutboundBindAddress 10.0.0.2", "remove a line", &["OutboundBindAddress 10.0.0.1"]),
    ("ReachableAddresses reject *:25", "end it with *:*", &["ReachableAddresses reject *:25, *:*"]),
    ("FirewallPorts 443", "without FascistFirewall 1", &["FirewallPorts 443|FascistFirewall 1"]),
    ("TCPProxy 10.0.0.1:1", "write haproxy, and then", &["TCPProxy haproxy 10.0.0.1:1"]),
    ("TCPProxy haproxy 10.0.0.1", "add one", &["TCPProxy haproxy 10.0.0.1:1"]),
    ("Socks5Proxy me:pw@10.0.0.1", "a login has options of its own",
        &["Socks5Proxy 10.0.0.1|Socks5ProxyUsername me|Socks5ProxyPassword pw"]),
    ("Socks5Proxy 10.0.0.1|Socks5ProxyUsername me", "set both",
        &["Socks5Proxy 10.0.0.1|Socks5ProxyUsername me|Socks5ProxyPassword pw", "Socks5Proxy 10.0.0.1"]),
    ("Socks5Proxy proxy.invalid", "write its IP address", &["Socks5Proxy 10.0.0.1"]),
    ("HTTPSProxyAuthenticator LONG", "shorten it", &["HTTPSProxyAuthenticator a:b"]),
    ("HTTPSProxyAuthenticator \"a:b\\n\"", "remove that", &["HTTPSProxyAuthenticator a:b"]),
    ("ClientTransportPlugin obfs4", "write NAME exec FILE, or NAME socks5 ADDRESS:PORT",
        &["ClientTransportPlugin obfs4 exec /bin/pt", "ClientTransportPlugin obfs4 socks5 127.0.0.1:1"]),
    ("ClientTransportPlugin 4obfs exec /bin/pt", "and no digit first", &["ClientTransportPlugin obfs_4 exec /bin/pt"]),
    ("ClientTransportPlugin a,b socks5 127.0.0.1:1", "give each a line",
        &["ClientTransportPlugin a socks5 127.0.0.1:1|ClientTransportPlugin b socks5 127.0.0.1:2"]),
    ("Socks5Proxy 10.0.0.1|ClientTransportPlugin a socks5 127.0.0.1:1", "remove the proxy here, or run it with exec",
        &["ClientTransportPlugin a socks5 127.0.0.1:1", "Socks5Proxy 10.0.0.1|ClientTransportPlugin a exec /bin/pt"]),
    ("Sandbox 1|ClientTransportPlugin a exec /bin/pt", "name its socks5 port, or set Sandbox 0",
        &["Sandbox 1|ClientTransportPlugin a socks5 127.0.0.1:1", "Sandbox 0|ClientTransportPlugin a exec /bin/pt"]),
    ("UseBridges 1", "Add a Bridge line, or set UseBridges 0", &["BRIDGES", "UseBridges 0"]),
    ("Bridge Bridge 192.0.2.1:443", "remove one", &["Bridge 192.0.2.1:443"]),
    ("Bridge bridge.example:443", "as in 192.0.2.1:443 or [2001:db8::1]:443",
        &["Bridge 192.0.2.1:443", "Bridge obfs4 [2001:db8::1]:443"]),
    ("BRIDGES|UpdateBridgesFromAuthority 1", "remove it if you accept that", &["BRIDGES"]),
    ("BRIDGES|RELAY", "remove UseBridges or ORPort", &["RELAY", "BRIDGES"]),
    ("BRIDGES|SINGLE|SocksPort 0", "remove UseBridges, or both HiddenServiceSingleHopMode and",
        &["SINGLE|SocksPort 0", "BRIDGES|SocksPort 0"]),
    ("BRIDGES|EntryNodes ID", "Remove one of them", &["BRIDGES", "EntryNodes ID"]),
    ("SITE|EntryNodes ID", "name at least two", &["SITE|EntryNodes ID,cccccccccccccccccccccccccccccccccccccccc"]),
    ("ExcludeNodes {de}|GeoIPFile /absent", "or set GeoIPFile", &["ExcludeNodes {de}|GeoIPFile GEOIP"]),
    ("TestingTorNetwork 1", "add your own network's DirAuthority lines", &["TestingTorNetwork 1|NETWORK"]),
    ("DirAuthority a orport=1 127.0.0.1:2 ID", "add v3ident=", &["NETWORK"]),
    ("DirAuthority a v3ident=ID 127.0.0.1:2 ID", "add orport=PORT", &["NETWORK"]),
    ("DirAuthority a orport=1 fast v3ident=ID 127.0.0.1:2 ID", "correct or remove it", &["NETWORK"]),
    ("DirAuthority a mldsa=cc orport=1 v3ident=ID 127.0.0.1:2 ID", "copy mldsa=", &["PINNED"]),
    ("PINNED|PINNED", "keep mldsa= on one line", &["PINNED|NETWORK"]),
    ("FallbackDir 10.0.0.1:80 orport=1", "add id=FINGERPRINT", &["FallbackDir 10.0.0.1:80 orport=1 id=ID"]),
    ("FallbackDir orport=1 id=ID", "start the line with it", &["FallbackDir 10.0.0.1:80 orport=1 id=ID"]),
    ("FallbackDir 10.0.0.1:80 10.0.0.2:80 orport=1 id=ID", "use one line each",
        &["FallbackDir 10.0.0.1:80 orport=1 id=ID|FallbackDir 10.0.0.2:80 orport=1 id=ID"]),
    ("PostQuantum strict", "use required", &["PostQuantum required"]),
    ("PostQuantum 0|PostQuantumRelays 1", "remove one of the two", &["PostQuantum 0", "PostQuantumRelays 1"]),
    ("OnionPassWallet memory|OnionPassKeep ONION", "remove one of them",
        &["OnionPassWallet memory", "OnionPassKeep ONION"]),
    ("OnionPass 0|OnionPassKeep ONION", "remove this line, or OnionPass 0", &["OnionPass 0", "OnionPassKeep ONION"]),
    ("ORPort 192.0.2.1:1|Address 1.2.3.4", "add your network's DirAuthority lines",
        &["NETWORK|ORPort 192.0.2.1:1|Address 1.2.3.4"]),
    ("RELAY|Socks5Proxy 10.0.0.1", "remove this", &["RELAY"]),
    ("RELAY|BandwidthRate 10 KB", "at least 75 KB a second; raise it", &["RELAY|BandwidthRate 75 KB"]),
    ("RELAY|ExitPolicy reject *:25", "end them with reject *:*", &["RELAY|ExitPolicy reject *:25, reject *:*"]),
    ("RELAY|ExitPolicy accept *:80", "write ExitPolicy reject *:*", &["RELAY|ExitPolicy reject *:*"]),
    ("RELAY|Nickname a-b", "use 1 to 19 ASCII letters and digits", &["RELAY|Nickname a1"]),
    ("RELAY|ContactInfo \"a\\nb\"", "remove it", &["RELAY|ContactInfo ab"]),
    ("RELAY|PublishServerDescriptor 0", "set it to 1", &["RELAY|PublishServerDescriptor 1"]),
    ("RELAY|ORPort 0", "remove one", &["RELAY", "NETWORK|ORPort 0"]),
    ("RELAY|ORPort 127.0.0.1:1", "remove one", &["RELAY"]),
    ("RELAY|ORPort 127.0.0.1:2", "add NoAdvertise", &["RELAY|ORPort 127.0.0.1:2 NoAdvertise"]),
    ("NETWORK|ORPort 1", "add an Address line with the IPv4 address", &["NETWORK|ORPort 1|Address 10.0.0.1"]),
    ("RELAY NoListen", "add one that listens", &["RELAY NoListen|ORPort 2 NoAdvertise"]),
    ("NETWORK|ORPort [::1]:1", "add an ORPort that does", &["RELAY|ORPort [::1]:1"]),
    ("RELAY|Address 10.0.0.1:1", "remove it here", &["RELAY|Address 10.0.0.1"]),
    ("RELAY|Address 10.0.0.1|Address 10.0.0.2", "remove one", &["RELAY|Address 10.0.0.1"]),
    ("RELAY|Address 0.0.0.0", "write the one at which others reach you", &["RELAY|Address 10.0.0.1"]),
    ("RELAY|ORPort 2 NoListen NoAdvertise", "remove one",
        &["RELAY|ORPort 2 NoAdvertise", "RELAY|ORPort 2 NoListen|Address 10.0.0.1"]),
    ("RELAY|ORPort auto NoListen", "write the port", &["RELAY|ORPort 2 NoListen"]),
    ("RELAY IPv6Only", "remove it", &["RELAY"]),
    ("HiddenServicePort 80", "put one above it", &["SITE"]),
    ("HiddenServiceDir /absent/a", "add a HiddenServicePort line below it", &["SITE"]),
    ("SITE|SITE", "put all its ports under one HiddenServiceDir, or use another directory",
        &["SITE|HiddenServicePort 22", "SITE|HiddenServiceDir /absent/b|HiddenServicePort 80"]),
    ("SITE|HiddenServicePort", "add one, or remove the line", &["SITE|HiddenServicePort 22", "SITE"]),
    ("SITE|HiddenServicePort 22 unix:/a b", "a path with spaces as unix:",
        &["SITE|HiddenServicePort 22 unix:\"/a b\""]),
    ("SITE|HiddenServiceVersion 2", "remove this line", &["SITE"]),
    ("SITE|HiddenServiceSingleHopMode 1", "to 1 and SocksPort to 0 if you accept that, or else neither",
        &["SITE|SINGLE|SocksPort 0", "SITE"]),
    ("SITE|SINGLE", "set SocksPort 0", &["SITE|SINGLE|SocksPort 0"]),
    ("INSTANCE|HiddenServiceCluster redis://10.0.0.1", "remove this line or",
        &["INSTANCE", "SITE|HiddenServiceCluster redis://10.0.0.1"]),
    ("SITE|HiddenServiceOnionBalanceInstance 1", "write MasterOnionAddress ADDRESS.onion in it", &["INSTANCE"]),
    ("SINGLE|SocksPort 0|SITE|HiddenServiceCluster redis://ONION", "use a private address or rediss://", &[
        "SINGLE|SocksPort 0|SITE|HiddenServiceCluster redis://10.0.0.1",
        "SINGLE|SocksPort 0|SITE|HiddenServiceCluster rediss://1.2.3.4",
    ]),
    ("BRIDGES|SITE|HiddenServiceCluster rediss://1.2.3.4", "use a private address or an onion address",
        &["BRIDGES|SITE|HiddenServiceCluster redis://10.0.0.1", "BRIDGES|SITE|HiddenServiceCluster redis://ONION"]),
    ("SITE|HiddenServiceMaxStreamsCloseCircuit 1", "set HiddenServiceMaxStreams, or remove this line",
        &["SITE|HiddenServiceMaxStreamsCloseCircuit 1|HiddenServiceMaxStreams 9", "SITE"]),
    ("SITE|HiddenServicePoWDefensesEnabled 1|HiddenServicePoWQueueBurst 9", "raise the burst, or lower the rate", &[
        "SITE|HiddenServicePoWDefensesEnabled 1|HiddenServicePoWQueueBurst 250",
        "SITE|HiddenServicePoWDefensesEnabled 1|HiddenServicePoWQueueBurst 9|HiddenServicePoWQueueRate 9",
    ]),
    ("SITE|HiddenServicePoWDefensesEnabled 0|HiddenServicePoWQueueRate 9", "set HiddenServicePoWDefensesEnabled 1, or remove this line", &[
        "SITE|HiddenServicePoWDefensesEnabled 1|HiddenServicePoWQueueRate 9",
        "SITE|HiddenServicePoWDefensesEnabled 0",
    ]),
    ("SITE|HiddenServiceEnableIntroDoSRatePerSec 9", "set HiddenServiceEnableIntroDoSDefense 1, or remove this line",
        &["SITE|HiddenServiceEnableIntroDoSRatePerSec 9|HiddenServiceEnableIntroDoSDefense 1", "SITE"]),
    ("PASSES|HiddenServiceEnableIntroDoSDefense 1", "a limit of 25 defeats passes", &[
        "PASSES|HiddenServiceEnableIntroDoSDefense 0",
        "PASSES|HiddenServiceEnableIntroDoSDefense 1|HiddenServiceEnableIntroDoSRatePerSec 250|HiddenServiceEnableIntroDoSBurstPerSec 250",
    ]),
    ("SITE|HiddenServicePoWDefensesEnabled 1|HiddenServiceEnableIntroDoSDefense 1", "raise both to 250 or more", &[
        "SITE|HiddenServicePoWDefensesEnabled 1|HiddenServiceEnableIntroDoSDefense 1|HiddenServiceEnableIntroDoSRatePerSec 250|HiddenServiceEnableIntroDoSBurstPerSec 250",
    ]),
    ("PASSES|HiddenServicePoWDefensesEnabled 0", "could not get in to earn passes; remove this line", &["PASSES"]),
    ("PASSES|HiddenServiceOnionPassPrice 0", "raise this, or remove the line",
        &["PASSES|HiddenServiceOnionPassPrice 1", "PASSES"]),
    ("PASSES|HiddenServiceOnionPassPerKey 100", "raise HiddenServiceOnionPassPerKey above",
        &["PASSES|HiddenServiceOnionPassPerKey 6001"]),
    ("SITE|HiddenServiceOnionPassPrice 9", "add HiddenServiceOnionPass pow, or remove this line",
        &["PASSES|HiddenServiceOnionPassPrice 9", "SITE"]),
    ("SITE|HiddenServiceOnionPassSocket /run/a", "set HiddenServiceOnionPass application and HiddenServiceExportCircuitID haproxy, or remove",
        &["GRANTS|HiddenServiceOnionPassSocket /run/a", "SITE"]),
    ("SITE|HiddenServiceOnionPass application|HiddenServiceOnionPassSocket /run/a", "add HiddenServiceExportCircuitID haproxy",
        &["GRANTS|HiddenServiceOnionPassSocket /run/a"]),
    ("GRANTS", "add HiddenServiceOnionPassSocket PATH, or set HiddenServiceOnionPass pow", &[
        "GRANTS|HiddenServiceOnionPassSocket /run/a",
        "PASSES|HiddenServiceExportCircuitID haproxy",
        "GRANTS|ControlSocket /run/a",
    ]),
    ("GRANTS|HiddenServiceOnionPassSocket /run/a|HiddenServiceOnionPassPrice 9", "have no price; remove this line",
        &["GRANTS|HiddenServiceOnionPassSocket /run/a"]),
];

/// The same for command lines.
const COMMAND_LINES: &[(&str, &str, &[&str])] = &[
    ("--SocksPort=9050", "put a space after", &["--SocksPort 9050"]),
    ("/dev/null", "put -f before a torrc", &["-f /dev/null"]),
    ("--dump-config", "put short or full after", &["--dump-config short", "--dump-config full"]),
    ("--hash-password open sesame", "with one password", &["--hash-password sesame"]),
    ("-f /dev/null -f /dev/null", "join the files with %include", &["-f /dev/null"]),
];

fn expand(torrc: &str, home: &Path) -> String {
    let home = home.display();
    let words = [
        ("PASSES", "SITE|HiddenServiceOnionPass pow".into()),
        (
            "GRANTS",
            "SITE|HiddenServiceOnionPass application|HiddenServiceExportCircuitID haproxy".into(),
        ),
        ("SITE", "HiddenServiceDir /absent/a|HiddenServicePort 80".into()),
        (
            "INSTANCE",
            format!(
                "HiddenServiceDir {home}|HiddenServicePort 80|HiddenServiceOnionBalanceInstance 1"
            ),
        ),
        ("SINGLE", "HiddenServiceSingleHopMode 1|HiddenServiceNonAnonymousMode 1".into()),
        ("BRIDGES", "UseBridges 1|Bridge 192.0.2.1:443".into()),
        ("RELAY", "NETWORK|ORPort 127.0.0.1:1".into()),
        ("NETWORK", "DirAuthority a orport=1 v3ident=ID 127.0.0.1:2 ID".into()),
        (
            "PINNED",
            format!("DirAuthority a mldsa={} orport=1 v3ident=ID 127.0.0.1:2 ID", "c".repeat(64)),
        ),
        ("=ID", format!("={}", "a".repeat(40))),
        (" ID", format!(" {}", "b".repeat(40))),
        ("ONION", ONION.into()),
        ("LONG", "x".repeat(600)),
        (" HASH", format!(" {}", HashedPassword::new(b"sesame"))),
        ("GEOIP", format!("{home}/geoip")),
        ("|", "\n".into()),
    ];
    // The temporary directory's name may hold any letters, so it is never searched for words.
    let text = words.iter().fold(torrc.to_owned(), |text, (word, meaning): &(_, String)| {
        text.replace(word, &meaning.replace(&home.to_string(), "\0"))
    });
    text.replace('\0', &home.to_string())
}

const ONION: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";

/// What is wrong with each case, if anything is.
fn failures(
    cases: &[(&str, &str, &[&str])],
    read: impl Fn(&str) -> (Option<Config>, Report),
) -> Vec<String> {
    let messages = |report: &Report| {
        let notes = report.notes().iter().map(|(_, text)| text.clone());
        Vec::from_iter(report.errors().into_iter().chain(notes)).join("\n")
    };
    let mut failures = Vec::new();
    for (faulty, advice, remedies) in cases {
        let said = messages(&read(faulty).1);
        if !said.contains(advice) {
            failures.push(format!("{faulty:?} is not told {advice:?}, but: {said}"));
        }
        for remedy in *remedies {
            let (config, report) = read(remedy);
            let said = messages(&report);
            if config.is_none() || said.contains(advice) {
                failures.push(format!("{remedy:?} follows {advice:?}, and is told: {said}"));
            }
        }
    }
    failures
}

#[test]
fn advice_about_a_torrc_works() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("ob_config"), format!("MasterOnionAddress {ONION}")).unwrap();
    fs::write(home.path().join("geoip"), "1,2,DE\n").unwrap();
    let failures = failures(TORRCS, |torrc| load(expand(torrc, home.path())));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn advice_about_a_command_line_works() {
    let read = |line: &str| load_layers("", b"", &Vec::from_iter(line.split(' ')));
    let failures = failures(COMMAND_LINES, read);
    assert!(failures.is_empty(), "{failures:#?}");
}
