//! The rows of every other option of tor 0.4.9, grouped by what Tearless does about them and why.
//!
//! [`Support`] gives the rule by which they are judged. A value that asks for nothing, such as
//! `BridgeRelay 0`, is always accepted. To implement an option, move it under `obeyed/`.

use crate::row::Kind::{self, *};
use crate::row::Support::{self, *};
use crate::row::{Row, Scope};

/// Options whose rows differ only in name.
#[derive(Clone, Copy)]
struct Alike {
    kind: Kind,
    names: &'static str,
    default: Option<&'static str>,
    also_harmless: Option<&'static str>,
}

const fn of(kind: Kind, names: &'static str) -> Alike {
    Alike { kind, names, default: None, also_harmless: None }
}

impl Alike {
    /// Without this, the default is 0, `auto` or unset, according to the kind.
    const fn default(self, value: &'static str) -> Self {
        Self { default: Some(value), ..self }
    }

    const fn also_harmless(self, value: &'static str) -> Self {
        Self { also_harmless: Some(value), ..self }
    }
}

pub(super) fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for &(support, options) in GROUPS {
        for &Alike { kind, names, default, also_harmless } in options {
            for name in names.split_whitespace() {
                let row = Row::new(name, kind, Scope::Daemon, "");
                rows.push(Row { support, default, also_harmless, ..row });
            }
        }
    }
    rows
}

#[rustfmt::skip]
const GROUPS: &[(Support, &[Alike])] = &[
    (Refused("links to relays would bypass this proxy, as they do in tor (HTTPSProxy carries them)"), &[
        of(Text, "HTTPProxy"),
    ]),
    (Refused("you would join the public network"), &[
        of(List, "AlternateDirAuthority"),
    ]),
    (Refused("traffic would go on past your quota"), &[
        of(Size, "AccountingMax"),
    ]),
    (Refused("the same guards would see you wherever you go"), &[
        of(Flag, "UseEntryGuards").default("1"),
    ]),
    (Refused("a guard that breaks circuits would be kept"), &[
        of(AutoFlag, "PathBiasDropGuards").also_harmless("0"),
    ]),
    (Refused("you would be warned of a guard that breaks circuits at the consensus's thresholds, not yours"), &[
        of(Number, "
            PathBiasCircThreshold PathBiasScaleThreshold PathBiasScaleUseThreshold
            PathBiasUseThreshold
        ").default("-1"),
        of(Fraction, "
            PathBiasExtremeRate PathBiasExtremeUseRate PathBiasNoticeRate PathBiasNoticeUseRate
            PathBiasWarnRate
        ").default("-1"),
    ]),
    (Refused("circuits could be built from less of the network than you asked for"), &[
        of(Fraction, "PathsNeededToBuildCircuits").default("-1"),
    ]),
    (Refused("directories would get requests that you turned off"), &[
        of(Flag, "FetchServerDescriptors").default("1"),
    ]),
    (Refused("directory requests would not be anonymous"), &[
        of(Flag, "__AllDirActionsPrivate"),
    ]),
    (Refused("anyone could connect to the service"), &[
        of(Obsolete, "HiddenServiceAuthorizeClient"),
    ]),
    (Refused("the relay would never be an exit"), &[
        of(AutoFlag, "ExitRelay").also_harmless("0"),
    ]),
    (Refused("the relay would never be a bridge, and would be listed publicly"), &[
        of(Flag, "BridgeRelay"),
    ]),
    (Refused("nothing would answer on this port"), &[
        of(List, "DirPort").also_harmless("0"),
    ]),
    (Refused("the authority that you expect would not run"), &[
        of(Flag, "AuthoritativeDirectory V3AuthoritativeDirectory BridgeAuthoritativeDir"),
    ]),
    (RefusedInRelay("the relay would never be an exit"), &[
        of(Flag, "ReducedExitPolicy IPv6Exit"),
    ]),
    (RefusedInRelay("the relay would never be a bridge, and would be listed publicly"), &[
        of(List, "ServerTransportListenAddr ServerTransportOptions ServerTransportPlugin"),
        of(List, "ExtORPort").also_harmless("0"),
        of(Text, "BridgeDistribution"),
    ]),
    (RefusedInRelay("clients could put several of your relays in one circuit"), &[
        of(List, "MyFamily FamilyId"),
    ]),
    (RefusedInRelay("the identity key would be made and kept here"), &[
        of(Flag, "OfflineMasterKey"),
    ]),
    (RefusedInRelay("the relay would use the keys in DataDirectory/keys"), &[
        of(Path, "KeyDirectory"),
    ]),
    // Refusing to start would leave these ports just as closed, and all the others too.
    (Warned("nothing answers on this port; send its applications to a SocksPort"), &[
        of(List, "NATDPort").also_harmless("0"),
    ]),
    (Warned("a site may see you come from several exits"), &[
        of(Commas, "TrackHostExits"),
    ]),
    (Warned("signals still stop or reload the daemon"), &[
        of(Flag, "__DisableSignalHandlers"),
    ]),
    (Warned("one link may use all the bandwidth"), &[
        of(Size, "PerConnBWRate PerConnBWBurst"),
    ]),
    (Warned("a relay may advertise more"), &[
        of(Size, "MaxAdvertisedBandwidth").default("1073741824"),
    ]),
    (Warned("a relay always serves the directory"), &[
        of(Flag, "DirCache").default("1"),
    ]),
    (Warned("a relay serves the directory to everyone"), &[
        of(List, "DirPolicy"),
    ]),
    (Ignored("it is obsolete in tor too; remove it"), &[
        of(Obsolete, "
            __UseFilteringSSLBufferevents AllowDotExit AllowInvalidNodes AllowSingleHopCircuits
            AllowSingleHopExits AlternateHSAuthority AndroidIdentityTag AuthDirBadDir
            AuthDirBadDirCCs AuthDirListBadDirs AuthDirMaxServersPerAuthAddr AuthDirRejectUnlisted
            CircuitIdleTimeout ClientAutoIPv6ORPort
            ClientBootstrapConsensusAuthorityOnlyMaxDownloadTries
            ClientBootstrapConsensusMaxDownloadTries CloseHSClientCircuitsImmediatelyOnTimeout
            CloseHSServiceRendCircuitsImmediatelyOnTimeout ControlListenAddress DirListenAddress
            DisableIOCP DisableV2DirectoryInfo_ DNSListenAddress DynamicDHGroups
            ExcludeSingleHopRelays FallbackNetworkstatusFile FastFirstHopPK FetchV2Networkstatus
            Group HidServAuth HidServDirectoryV2 MaxOnionsPending NamingAuthoritativeDirectory
            NATDListenAddress OptimisticData ORListenAddress PathBiasDisableRate
            PathBiasMultFactor PathBiasScaleFactor PathBiasUseCloseCounts PortForwarding
            PortForwardingHelper PredictedPortsRelevanceTime PreferTunneledDirConns
            RecommendedPackages RunTesting SchedulerHighWaterMark__ SchedulerLowWaterMark__
            SchedulerMaxFlushCells__ SocksListenAddress StrictEntryNodes StrictExitNodes
            Support022HiddenServices TestingCertMaxDownloadTries TestingConsensusMaxDownloadTries
            TestingDescriptorMaxDownloadTries TestingEnableTbEmptyEvent
            TestingEstimatedDescriptorPropagationTime TestingMicrodescMaxDownloadTries TLSECGroup
            Tor2webMode Tor2webRendezvousPoints TransListenAddress TunnelDirConns
            UseEntryGuardsAsDirGuards UseFilteringSSLBufferevents UseNTorHandshake
            UserspaceIOCPBuffers V1AuthoritativeDirectory V2AuthoritativeDirectory
            VoteOnHidServDirectoriesV2 WarnUnsafeSocks
        "),
    ]),
    (Ignored("it only adjusts an option that is not implemented"), &[
        of(Flag, "ExtORPortCookieAuthFileGroupReadable"),
        of(Text, "HTTPProxyAuthenticator AccountingStart"),
        of(Path, "ExtORPortCookieAuthFile DirPortFrontPage FamilyKeyDirectory"),
        of(Text, "AccountingRule").default("max"),
        of(Interval, "TrackHostExitsExpire"),
    ]),
    (Ignored("only a bridge itself is asked for its descriptor, on the daemon's own schedule"), &[
        of(List, "AlternateBridgeAuthority"),
        of(Flag, "ReconfigDropsBridgeDescs"),
        of(Text, "TestingBridgeBootstrapDownloadInitialDelay TestingBridgeDownloadInitialDelay"),
    ]),
    (Ignored("directories are reached only at their ORPort"), &[
        of(List, "ReachableDirAddresses"),
        of(AutoFlag, "ClientPreferIPv6DirPort"),
    ]),
    (Ignored("the daemon fetches only the documents that it needs, on its own schedule"), &[
        of(AutoFlag, "UseMicrodescriptors"),
        of(Flag, "
            FetchDirInfoEarly FetchDirInfoExtraEarly FetchUselessDescriptors DownloadExtraInfo
        "),
        of(Fraction, "DirAuthorityFallbackRate"),
        of(Number, "ClientBootstrapConsensusMaxInProgressTries"),
        of(Text, "
            ClientBootstrapConsensusAuthorityDownloadInitialDelay
            ClientBootstrapConsensusAuthorityOnlyDownloadInitialDelay
            ClientBootstrapConsensusFallbackDownloadInitialDelay
            TestingClientConsensusDownloadInitialDelay TestingClientDownloadInitialDelay
            TestingServerConsensusDownloadInitialDelay TestingServerDownloadInitialDelay
        "),
        of(Interval, "TestingClientMaxIntervalWithoutRequest TestingDirConnectionMaxStall"),
    ]),
    (Ignored("the daemon times its own circuits, streams and links"), &[
        of(Interval, "NewCircuitPeriod CircuitStreamTimeout KeepalivePeriod"),
        of(Number, "MaxClientCircuitsPending"),
    ]),
    (Ignored("this part of the protocol cannot be adjusted"), &[
        of(Flag, "__AlwaysCongestionControl AllowNonRFC953Hostnames"),
        of(AutoFlag, "ExtendByEd25519ID UseGuardFraction"),
    ]),
    (Ignored("a stream stays on one conflux leg, so there is no traffic to schedule"), &[
        of(Text, "ConfluxClientUX"),
    ]),
    (Ignored("the daemon schedules its own cells, and manages its own sockets and ciphers"), &[
        of(Commas, "Schedulers"),
        of(Fraction, "KISTSockBufSizeFactor CircuitPriorityHalflife"),
        of(Milliseconds, "KISTSchedRunInterval TokenBucketRefillInterval"),
        of(Flag, "CountPrivateBandwidth ConstrainedSockets DisableOOSCheck HardwareAccel"),
        of(Number, "ConnLimit").default("1000"),
        of(Size, "ConstrainedSockSize"),
        of(Text, "AccelName"),
        of(Path, "AccelDir"),
    ]),
    (Ignored("the daemon does not log or report this"), &[
        of(Interval, "HeartbeatPeriod"),
        of(Flag, "
            LogMessageDomains ProtocolWarnings MainloopStats TestingEnableCellStatsEvent
            TestingEnableConnBwEvent
        "),
        of(Size, "MaxUnparseableDescSizeToLog"),
    ]),
    (Ignored("no statistics are gathered or published"), &[
        of(Flag, "
            CellStatistics ConnDirectionStatistics DirReqStatistics EntryStatistics
            ExitPortStatistics ExtraInfoStatistics HiddenServiceStatistics OverloadStatistics
            PaddingStatistics BridgeRecordUsageByCountry
        "),
        of(Interval, "RephistTrackTime"),
    ]),
    (Ignored("only an exit uses it"), &[
        of(Flag, "
            ExitPolicyRejectLocalInterfaces ReevaluateExitPolicy ServerDNSAllowBrokenConfig
            ServerDNSAllowNonRFC953Hostnames ServerDNSDetectHijacking ServerDNSRandomizeCase
            ServerDNSSearchDomains __SbwsExit
        "),
        of(Flag, "ExitPolicyRejectPrivate").default("1"),
        of(AutoFlag, "RefuseUnknownExits DoSStreamCreationEnabled"),
        of(List, "OutboundBindAddressExit"),
        of(Path, "ServerDNSResolvConfFile"),
        of(Commas, "ServerDNSTestAddresses"),
        of(Number, "DoSStreamCreationBurst DoSStreamCreationDefenseType DoSStreamCreationRate"),
    ]),
    (Ignored("a relay has its own limits, or takes them from the consensus"), &[
        of(AutoFlag, "DoSRefuseSingleHopClientRendezvous"),
        of(Number, "
            DoSCircuitCreationBurst DoSCircuitCreationDefenseType DoSCircuitCreationMinConnections
            DoSCircuitCreationRate DoSConnectionConnectBurst DoSConnectionConnectRate
            DoSConnectionDefenseType
        "),
        of(Interval, "
            DoSCircuitCreationDefenseTimePeriod DoSConnectionConnectDefenseTimePeriod
            MaxConsensusAgeForDiffs
        "),
        of(Milliseconds, "MaxOnionQueueDelay"),
    ]),
    (Ignored("a relay neither discovers nor tests its own address"), &[
        of(Flag, "AddressDisableIPv6 AssumeReachable DirAllowPrivateAddresses"),
        of(AutoFlag, "AssumeReachableIPv6"),
    ]),
    (Ignored("a relay renews its keys and its descriptor on its own schedule"), &[
        of(Interval, "
            SigningKeyLifetime SSLKeyLifetime TestingAuthKeyLifetime TestingAuthKeySlop
            TestingLinkCertLifetime TestingLinkKeySlop TestingSigningKeySlop
            TestingMinTimeToReportBandwidth
        "),
    ]),
    (Ignored("only a directory authority uses it"), &[
        of(Flag, "
            AuthDirHasIPv6Connectivity AuthDirListBadExits AuthDirListMiddleOnly AuthDirPinKeys
            AuthDirRejectRequestsUnderLoad AuthDirSharedRandomness AuthDirTestEd25519LinkKeys
            AuthDirTestReachability V3AuthUseLegacyKey TestingDirAuthVoteExitIsStrict
            TestingDirAuthVoteGuardIsStrict TestingDirAuthVoteHSDirIsStrict
            VersioningAuthoritativeDirectory
        "),
        of(Number, "
            AuthDirMaxServersPerAddr V3AuthNIntervalsValid MinMeasuredBWsForAuthToIgnoreAdvertised
        "),
        of(Fraction, "AuthDirVoteGuardBwThresholdFraction AuthDirVoteGuardGuaranteeWFU"),
        of(Interval, "
            AuthDirVoteGuardGuaranteeTimeKnown AuthDirVoteStableGuaranteeMinUptime
            AuthDirVoteStableGuaranteeMTBF V3AuthDistDelay V3AuthVoteDelay V3AuthVotingInterval
            TestingAuthDirTimeToLearnReachability TestingV3AuthInitialDistDelay
            TestingV3AuthInitialVoteDelay TestingV3AuthInitialVotingInterval
            TestingV3AuthVotingStartOffset MinUptimeHidServDirectoryV2
        "),
        of(Size, "
            AuthDirFastGuarantee AuthDirGuardBWGuarantee TestingMinExitFlagThreshold
            TestingMinFastFlagThreshold
        "),
        of(Commas, "AuthDirBadExitCCs AuthDirInvalidCCs AuthDirMiddleOnlyCCs AuthDirRejectCCs"),
        of(Relays, "
            AuthDirVoteGuard TestingDirAuthVoteExit TestingDirAuthVoteGuard
            TestingDirAuthVoteHSDir
        "),
        of(List, "
            AuthDirBadExit AuthDirInvalid AuthDirMiddleOnly AuthDirReject
            RecommendedClientVersions RecommendedServerVersions RecommendedVersions
            ConsensusParams
        "),
        of(Path, "V3BandwidthsFile GuardfractionFile"),
        of(Text, "MinimalAcceptedServerVersion BridgePassword"),
    ]),
];
