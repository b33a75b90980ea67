//! A bridge of stock tor, which is also reached through Debian's `obfs4proxy`.

use std::fs;

use tearless_lab::{Daemon, Ports};

use super::{Implementation, Scene, eventually, unpacked};

/// It is in no consensus, and ends on drop.
pub struct StockBridge {
    ports: Ports,
    fingerprint: String,
    /// `cert=… iat-mode=0`.
    obfs4_arguments: String,
    _daemon: Daemon,
}

impl StockBridge {
    /// Returns once it has the directory and both its ports are open.
    pub fn start(scene: &Scene, name: &str) -> Self {
        let ports = Ports::anywhere(2).unwrap();
        let lines = [
            "BridgeRelay 1\nPublishServerDescriptor 0\nAssumeReachable 1\nExitRelay 0".into(),
            "Address 127.0.0.1\nAddressDisableIPv6 1\nContactInfo lab\nNumCPUs 1".into(),
            "GeoIPFile /dev/null\nGeoIPv6File /dev/null\nExtORPort auto".into(),
            format!("Nickname {name}\nORPort 127.0.0.1:{}", ports.first()),
            format!("ServerTransportPlugin obfs4 exec {}", unpacked("bin/obfs4proxy").display()),
            format!("ServerTransportListenAddr obfs4 127.0.0.1:{}", ports.first() + 1),
        ];
        let daemon = scene.daemon(Implementation::Stock, name, &lines);
        let read = |file| fs::read_to_string(scene.path(name).join("data").join(file));
        eventually(|| daemon.log().contains("Registered server transport 'obfs4'"));
        let template = read("pt_state/obfs4_bridgeline.txt").unwrap();
        let obfs4_arguments = template.rsplit_once("<FINGERPRINT> ").unwrap().1.trim().to_owned();
        let fingerprint =
            read("fingerprint").unwrap().split_whitespace().nth(1).unwrap().to_owned();
        Self { ports, fingerprint, obfs4_arguments, _daemon: daemon }
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub fn or_port(&self) -> u16 {
        self.ports.first()
    }

    pub fn obfs4_port(&self) -> u16 {
        self.ports.first() + 1
    }

    /// The value of a `Bridge` line for its obfs4 port.
    pub fn obfs4_line(&self) -> String {
        let Self { fingerprint, obfs4_arguments, .. } = self;
        format!("obfs4 127.0.0.1:{} {fingerprint} {obfs4_arguments}", self.obfs4_port())
    }
}
