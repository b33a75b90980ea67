//! The options that choose relays.

use std::io;
use std::path::Path;
use std::time::Duration;

use tearless_host::file;
use tearless_onion::config::{GeoIpFiles, PathRules, RelaySet};

use crate::report::Report;
use crate::setting::Setting;
use crate::settings::Settings;
use crate::table::obeyed::nodes::NodeOptions;

const MAX_SPARE_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// What they say together.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSettings {
    /// Those that take one value.
    pub options: NodeOptions,
    /// The sets of relays. Subnets and long-lived ports are read with the daemon's other options.
    rules: PathRules,
}

/// Reads sets of relays, and remembers a line that needs the GeoIP file.
struct Reader<'a, 'r> {
    settings: &'a Settings,
    report: &'r mut Report,
    country_line: Option<&'a Setting>,
}

impl<'a> Reader<'a, '_> {
    /// The relays that `lines` name together.
    fn union(&mut self, lines: impl IntoIterator<Item = &'a Setting>) -> RelaySet {
        let mut set = RelaySet::default();
        for line in lines {
            self.report.parse(line, |text| set.add(text).map_err(|error| error.to_string()));
            if set.names_countries() {
                self.country_line.get_or_insert(line);
            }
        }
        set
    }

    fn option(&mut self, name: &'static str) -> RelaySet {
        let settings = self.settings;
        self.union(settings.lines(name))
    }
}

impl NodeSettings {
    pub(super) fn read(settings: &Settings, report: &mut Report) -> Self {
        let options = NodeOptions::read(settings.all(), report);
        let mut reader = Reader { settings, report: &mut *report, country_line: None };
        let rules = PathRules {
            entry_nodes: reader.option("EntryNodes"),
            middle_nodes: reader.option("MiddleNodes"),
            exit_nodes: reader.option("ExitNodes"),
            exclude_nodes: reader.option("ExcludeNodes"),
            exclude_exit_nodes: reader.option("ExcludeExitNodes"),
            strict_nodes: options.strict,
            node_families: settings.lines("NodeFamily").map(|it| reader.union([it])).collect(),
            layer2_nodes: reader.option("HSLayer2Nodes"),
            layer3_nodes: reader.option("HSLayer3Nodes"),
            disable_vanguards_lite: options.vanguards_lite == Some(false),
            exclude_unknown_countries: options.exclude_unknown,
            geoip: GeoIpFiles {
                ipv4: options.geoip_file.clone(),
                ipv6: options.geoip6_file.clone(),
            },
            ..PathRules::default()
        };
        if rules.need_countries()
            && let Some(line) = reader.country_line.or(settings.last("GeoIPExcludeUnknown"))
            && let Err(error) = check_readable(&options.geoip_file)
        {
            let cause = format!(
                "countries are looked up in {:?}, which cannot be read: {error}; install tor's \
                 GeoIP files (the package tor-geoipdb), or set GeoIPFile",
                options.geoip_file
            );
            report.refuse(line, cause);
        }
        if let Some(line) = settings.last("CircuitsAvailableTimeout")
            && options.spare_timeout > Some(MAX_SPARE_TIMEOUT)
        {
            report.refuse(line, "the time must be at most 24 hours");
        }
        check_risks(settings, &rules, report);
        Self { options, rules }
    }

    /// Gives them to the library.
    pub(crate) fn apply(&self, tor: &mut tearless_onion::Config) {
        tor.path_rules = PathRules {
            allow_shared_subnets: tor.path_rules.allow_shared_subnets,
            long_lived_ports: std::mem::take(&mut tor.path_rules.long_lived_ports),
            ..self.rules.clone()
        };
        tor.spare_timeout = self.options.spare_timeout.unwrap_or(tor.spare_timeout);
    }
}

/// The library reads the file, and builds no circuit if it cannot. This tells of the usual causes
/// before anything has changed.
fn check_readable(path: &Path) -> io::Result<()> {
    let metadata = file::open(path, std::fs::File::options().read(true))?.metadata()?;
    if !metadata.is_file() || metadata.len() == 0 {
        return Err(io::Error::other("it is empty, or is not a file"));
    }
    Ok(())
}

/// Refuses or warns of the choices that tor does.
fn check_risks(settings: &Settings, rules: &PathRules, report: &mut Report) {
    let entry_line = settings.last("EntryNodes");
    if let Some(line) = entry_line.filter(|_| settings.last("HiddenServiceDir").is_some()) {
        match rules.entry_nodes.listed_len() {
            None | Some(0) => {}
            Some(1) => report.refuse(
                line,
                "with a single guard, whoever suspects it can confirm that by taking it down and \
                 watching the service; name at least two",
            ),
            Some(_) => report.warn(line, "whoever guesses these guards can find the service"),
        }
    }
    if let Some(line) = settings.last("StrictNodes")
        && rules.strict_nodes
        && !rules.exclude_nodes.is_empty()
    {
        report.warn(
            line,
            "onion services whose directories or introduction points are all in \
                           ExcludeNodes cannot be reached",
        );
    }
    if let Some(line) = settings.last("VanguardsLiteEnabled")
        && rules.disable_vanguards_lite
        && rules.layer2_nodes.is_empty()
    {
        report.warn(line, "without vanguards, a peer who runs a relay can soon find the guard");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller;
    use crate::setting::Entry;
    use crate::snapshot::Snapshot;

    fn load(lines: &[(&str, &str)]) -> Result<Snapshot, String> {
        let mut settings = Settings::default();
        let mut report = Report::default();
        let entries = lines.iter().map(|(key, value)| Entry::new(key, value));
        settings.overlay(entries.collect(), &mut report);
        Snapshot::new(settings, &mut report).ok_or_else(|| report.errors().concat())
    }

    fn rules(lines: &[(&str, &str)]) -> PathRules {
        load(lines).unwrap().config.tor_config().path_rules
    }

    #[test]
    fn the_defaults_are_the_librarys() {
        let ours = load(&[]).unwrap().config.tor_config();
        let library = tearless_onion::Config::new("");
        assert_eq!(ours.path_rules, library.path_rules);
        assert_eq!(ours.spare_timeout, library.spare_timeout);
    }

    #[test]
    fn lines_add_up_except_that_each_family_is_its_own() {
        let lines = [
            ("ExcludeNodes", "one, two"),
            ("ExcludeNodes", "10.0.0.0/8"),
            ("NodeFamily", "a,b"),
            ("NodeFamily", "c,d"),
        ];
        let rules = rules(&lines);
        assert_eq!(rules.exclude_nodes, "one,two,10.0.0.0/8".parse().unwrap());
        assert_eq!(rules.node_families, ["a,b", "c,d"].map(|it| it.parse::<RelaySet>().unwrap()));
        let get = |key| controller::get(&load(&lines).unwrap(), key).unwrap();
        assert_eq!(get("ExcludeNodes"), ["ExcludeNodes=one,two,10.0.0.0/8"]);
        assert_eq!(get("NodeFamily"), ["NodeFamily=a,b", "NodeFamily=c,d"]);
        assert_eq!(get("ExitNodes"), ["ExitNodes"]);
    }

    #[test]
    fn a_malformed_entry_is_refused_and_named() {
        let error = load(&[("ExitNodes", "good,{de} {fr}")]).unwrap_err();
        assert!(error.contains(r#"ExitNodes: "{de} {fr}" is not"#), "{error}");
    }

    #[test]
    fn a_missing_geoip_file_is_a_mistake_only_if_a_country_is_needed() {
        let missing = ("GeoIPFile", "/nonexistent/geoip");
        assert!(load(&[missing, ("ExcludeNodes", "relay,10.0.0.0/8")]).is_ok());
        for needing in [
            ("ExcludeNodes", "{us}"),
            ("HSLayer3Nodes", "{??}"),
            ("NodeFamily", "{de}"),
            ("GeoIPExcludeUnknown", "1"),
        ] {
            let error = load(&[missing, needing]).unwrap_err();
            assert!(error.contains(needing.0) && error.contains(missing.1), "{error}");
        }
        assert!(load(&[("GeoIPFile", "/dev/null"), ("ExitNodes", "{de}")]).is_err());
    }

    #[test]
    fn a_service_needs_more_than_one_entry_node() {
        let with = |entry_nodes| {
            let directory = ("HiddenServiceDir", "/nonexistent/site");
            load(&[directory, ("HiddenServicePort", "80"), ("EntryNodes", entry_nodes)])
        };
        assert!(with("one").unwrap_err().contains("name at least two"));
        assert!(with("one,two").is_ok() && load(&[("EntryNodes", "one")]).is_ok());
    }
}
