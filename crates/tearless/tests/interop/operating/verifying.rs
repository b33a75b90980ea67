//! `--verify-config` foretells each failure of the start, and the advice of both works when followed.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};

use tearless_lab::{Ports, Scratch};

use super::{OFFLINE, can_switch_user, shell, start_offline, tearless, tree};
use crate::harness::Implementation::Ours;
use crate::harness::TEARLESS;

const SITE: &str = "HiddenServiceDir @/site\nHiddenServicePort 80\nHiddenServiceOnionPass pow";
/// Gives the daemon's user a service that has been made beforehand.
const KEYS: &str = "tearless key new site; chown -R nobody site";
const RELAY: &str = "DisableNetwork 0\nORPort 127.0.0.1:auto";

/// One way of following a message's advice.
#[derive(Clone, Copy)]
enum Remedy<'a> {
    /// The command that ends the message.
    ItsCommand,
    Shell(&'a str),
    /// These lines replace the faulty ones.
    Torrc(&'a str),
}
use Remedy::{ItsCommand, Shell, Torrc};

/// A script that sets a fault up, the lines of a torrc, the advice, and each way of following it.
type Case<'a> = (&'a str, &'a str, &'a str, &'a [Remedy<'a>]);

/// A daemon that becomes `nobody`, in a directory for which `@` stands in its torrc.
struct Home(Scratch);

impl Home {
    fn new() -> Option<Self> {
        let scratch = Scratch::new().unwrap();
        can_switch_user(scratch.path()).then_some(Self(scratch))
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write_torrc(&self, lines: &str) {
        let owner = std::process::id();
        let defaults = format!(
            "{OFFLINE}User nobody\nDataDirectory @/data\nSocksPort 0\n__OwningControllerProcess {owner}"
        );
        for (name, text) in
            [("defaults", defaults), ("torrc", format!("Log notice stdout\n{lines}"))]
        {
            fs::write(self.path().join(name), text.replace('@', self.path().to_str().unwrap()))
                .unwrap();
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(TEARLESS);
        command.current_dir(self.path()).args(["--defaults-torrc", "defaults", "-f", "torrc"]);
        command
    }

    fn verify(&self) -> Result<String, String> {
        let before = tree(self.path());
        let output = self.command().arg("--verify-config").output().unwrap();
        assert_eq!(tree(self.path()), before);
        let text = String::from_utf8(output.stdout).unwrap();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    /// Starts the daemon, and kills it once it is up. Gives its log, as `Err` if it did not start.
    fn start(&self) -> Result<String, String> {
        let mut daemon = self.command().stdout(Stdio::piped()).spawn().unwrap();
        let mut log = String::new();
        let mut lines = BufReader::new(daemon.stdout.take().unwrap()).lines().map(Result::unwrap);
        let is_up = lines.any(|line| {
            log += &format!("{line}\n");
            line.contains("Bootstrapped 0%")
        });
        daemon.kill().and_then(|()| daemon.wait()).unwrap();
        if is_up { Ok(log) } else { Err(log) }
    }

    fn follow(&self, remedy: Remedy<'_>, message: &str) {
        match remedy {
            ItsCommand => {
                let (_, command) = message.rsplit_once(": ").unwrap();
                shell(self.path(), command);
            }
            Shell(script) => drop(shell(self.path(), script)),
            Torrc(lines) => self.write_torrc(lines),
        }
    }
}

#[track_caller]
fn line_with<'a>(log: &'a str, advice: &str) -> &'a str {
    let found = log.lines().find(|line| line.contains(advice));
    found.unwrap_or_else(|| panic!("{advice:?} is not in:\n{log}")).split_once("] ").unwrap().1
}

/// Each fault stops the start and the check in the same words, and each remedy lets both pass.
fn assert_foretold_and_mended(cases: &[Case<'_>]) {
    for &(set_up, lines, advice, remedies) in cases {
        for &remedy in remedies {
            let Some(home) = Home::new() else { return };
            shell(home.path(), &set_up.replace("KEYS", KEYS));
            home.write_torrc(lines);
            let foretold = home.verify().expect_err(advice);
            let message = line_with(&foretold, advice);
            // The system's own words for the cause may differ.
            let said = home.start().expect_err(advice);
            assert_eq!(line_with(&said, advice).split(':').next(), message.split(':').next());
            home.follow(remedy, message);
            home.verify().expect(advice);
            home.start().expect(advice);
        }
    }
}

#[test]
fn faults_of_directories_and_files() {
    const MAKE: Remedy<'_> = Shell("install -d -o nobody absent");
    #[rustfmt::skip]
    assert_foretold_and_mended(&[
        ("", "DataDirectory @/absent/data", "or run: install -d", &[ItsCommand]),
        ("mkdir closed", "CacheDirectory @/closed/cache", "or run: install -d", &[ItsCommand]),
        ("", "HiddenServiceDir @/absent/site\nHiddenServicePort 80", "or run: install -d", &[ItsCommand]),
        ("ln -s absent data", "", "Mount what it links to, or remove the link", &[MAKE, Shell("rm data")]),
        ("touch data", "", "Move it away, or use another path", &[Shell("mv data old"), Torrc("DataDirectory @/new")]),
        ("mkdir data", "", "Run it as the owner, or run: chown", &[ItsCommand, Torrc("User root")]),
        ("install -d -m 700 closed", "DataDirectory @/closed/data", "Check the directories above it", &[Shell("chown nobody closed")]),
        ("install -d -o nobody data; touch data/lock", "", "Check who owns it", &[Shell("chown nobody data/lock")]),
        ("", "Log warn file @/absent/log", "Cannot open the log", &[MAKE]),
        ("touch log", "Log warn file @/log", "both must be writable", &[Shell("chown nobody log")]),
        ("", "PidFile @/absent/pid", "Cannot write the PidFile", &[MAKE]),
        ("", "ControlPort auto\nCookieAuthentication 1\nCookieAuthFile @/absent/cookie", "Cannot write the CookieAuthFile", &[MAKE]),
        ("", "ControlPort auto\nControlPortWriteToFile /dev/null", "change ControlPortWriteToFile", &[Torrc("ControlPort auto\nControlPortWriteToFile @/data/ports")]),
        ("", "__OwningControllerFD 99", "an inherited, connected socket", &[Torrc("")]),
    ]);
}

#[test]
fn faults_of_stored_state() {
    const DATA: &str = "install -d -m 700 -o nobody data";
    let later = |name| format!("{DATA}; echo '{{\"version\": 2}}' >data/tearless-{name}.json");
    let [guards, bridges, bias, vanguards, layers] =
        ["guards", "bridges", "path-bias", "vanguards", "layers"].map(later);
    // Nothing here can be that later version, so the file goes.
    let remove = [Shell("rm data/*.json")];
    let tors = format!("{DATA}; install -m 600 /dev/null data/state");
    let unreadable = format!("{DATA}; install -m 600 /dev/null data/tearless-guards.json");
    let relay = |file| format!("{DATA} data/keys; echo damaged >data/{file}");
    let [identity, onion, lost] =
        ["keys/secret_id_key", "keys/secret_onion_key_ntor", "fingerprint"].map(relay);
    let anew = [Shell("rm -r data")];
    #[rustfmt::skip]
    assert_foretold_and_mended(&[
        (&guards, "", "from a later Tearless", &remove),
        (&bridges, "", "from a later Tearless", &remove),
        (&bias, "", "from a later Tearless", &remove),
        (&vanguards, "FullVanguards 1", "from a later Tearless", &[Torrc("")]),
        (&layers, "HSLayer2Nodes 10.0.0.0/8", "from a later Tearless", &[Torrc("")]),
        (&unreadable, "", "Check the file and its owner", &[Shell("chown nobody data/*.json")]),
        (&tors, "", "or move it away to have new guards", &[Shell("chown nobody data/state"), Shell("mv data/state .")]),
        (&identity, RELAY, "is damaged", &anew),
        (&onion, RELAY, "is damaged", &anew),
        (&lost, RELAY, "or use an empty directory to get a new identity", &anew),
    ]);
}

#[test]
fn faults_of_a_services_keys() {
    const RESTORE: Remedy<'_> = Shell("cp -a backup/. site");
    let twice = format!("{SITE}\nHiddenServiceDir @/copy\nHiddenServicePort 80");
    let crowded = format!("{SITE}\nHiddenServiceNumIntroductionPoints 20");
    let single = "HiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";
    let [single, single_anew] =
        [SITE.to_owned(), SITE.replace("@/site", "@/new")].map(|site| format!("{single}\n{site}"));
    let anew = SITE.replace("@/site", "@/new");
    let many =
        "KEYS; head -c 32000 /dev/urandom | base32 -w 56 | head -n 900 | while read -r key; do
        echo descriptor:x25519:${key%?????}A >site/authorized_clients/$key.auth; done";
    let fewer = Shell("cd site/authorized_clients; rm $(ls | tail -n +20)");
    #[rustfmt::skip]
    assert_foretold_and_mended(&[
        ("KEYS; cp -a site backup; rm site/*secret_key", SITE, "Restore the key from a backup, or use an empty directory", &[RESTORE, Torrc(&anew)]),
        ("KEYS; cp -a site backup; echo >site/hs_ed25519_secret_key", SITE, "Restore it from a backup", &[RESTORE]),
        ("KEYS; cp -a site backup; tearless key new other; cp other/*public_key site", SITE, "if you are sure of the secret key, delete the other file", &[RESTORE, Shell("rm site/*public_key")]),
        ("tearless key new key; tearless key delegate key site --days 1; chown -R nobody site; cp -a site backup; echo >site/tearless-delegation", SITE, "Restore it from a backup", &[RESTORE]),
        ("KEYS; chown root site/*secret_key", SITE, "or run: chown -R", &[ItsCommand]),
        ("KEYS; chmod 0 site/*secret_key", SITE, "Run: chmod u+rX", &[ItsCommand]),
        ("KEYS; rm -r site/authorized_clients site/tearless-public", SITE, "confirm that everyone may visit with: truncate",
            &[ItsCommand, Shell("umask 077; touch site/tearless-public"), Shell("mkdir site/authorized_clients; tearless key client site a; mv a.auth site/authorized_clients")]),
        ("KEYS; rmdir site/authorized_clients; touch site/authorized_clients", SITE, "Put one in its place", &[Shell("rm site/authorized_clients; mkdir site/authorized_clients")]),
        ("KEYS; cp -a site copy", &twice, "Remove one of the two", &[Torrc(SITE)]),
        (many, &crowded, "remove some, or split them", &[fewer]),
        ("KEYS; mkdir site/onion_pass", SITE, "Check its owner", &[Shell("chown nobody site/onion_pass")]),
        ("KEYS; install -d -o nobody site/onion_pass; echo tearless-pass-keys 9 >site/onion_pass/keys", SITE, "from a later Tearless", &[Shell("rm -r site/onion_pass")]),
        ("KEYS", &single, "use a new directory, or confirm with: touch", &[ItsCommand, Torrc(&single_anew)]),
        ("KEYS; touch site/onion_service_non_anonymous", SITE, "use a new directory", &[Torrc(&anew)]),
    ]);
}

#[test]
fn faults_of_listeners() {
    let ports = Ports::anywhere(2).unwrap();
    let free = ports.first();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let scratch = Scratch::new().unwrap();
    let _unix = UnixListener::bind(scratch.path().join("socket")).unwrap();
    let open_up = format!("chmod -R 777 {}", scratch.path().display());
    let [control, relay, dns, unix, twice, overlapping] = [
        format!("ControlPort {}", tcp.local_addr().unwrap()),
        format!("DisableNetwork 0\nORPort {}", tcp.local_addr().unwrap()),
        format!("DisableNetwork 0\nDNSPort {}", udp.local_addr().unwrap()),
        format!("ControlSocket {}/socket WorldWritable", scratch.path().display()),
        format!("DisableNetwork 0\nSocksPort {free}\nControlPort {free}"),
        format!("DisableNetwork 0\nSocksPort 0.0.0.0:{free}\nMetricsPort {free}"),
    ];
    let change = [Torrc("ControlPort auto")];
    let own = Torrc("ControlSocket @/own/control");
    #[rustfmt::skip]
    assert_foretold_and_mended(&[
        ("", &control, "Stop it, or change ControlPort", &change),
        ("", &relay, "choose another ORPort", &[Torrc(RELAY)]),
        ("", &dns, "Stop it, or change DNSPort", &[Torrc("DisableNetwork 0\nDNSPort auto")]),
        (&open_up, &unix, "Stop it, or change ControlPort", &change),
        ("", &twice, "or change ControlPort", &change),
        ("", &overlapping, "or change MetricsPort", &change),
        ("", "ControlPort 192.0.2.1:9051\nCookieAuthentication 1", "an address of this machine", &change),
        ("", "ControlPort 952\nKeepBindCapabilities 0", "a port from 1024 up", &change),
        ("touch control", "ControlSocket @/control", "Move it away", &[Shell("mv control old")]),
        ("", "ControlSocket @/absent/run/control", "the directory above must exist", &[Shell("install -d -o nobody absent")]),
        ("", "ControlSocket @/absent/control WorldWritable", "Its directory must exist", &[Shell("install -d -o nobody absent")]),
        ("mkdir run", "ControlSocket @/run/control", "Use a directory of its own", &[own]),
        ("install -d -m 777 -o nobody run", "ControlSocket @/run/control", "Give it mode 700, or use a directory of its own", &[Shell("chmod 700 run"), own]),
        ("", "DataDirectoryGroupReadable 1\nControlSocket @/data/control", "Add RelaxDirModeCheck", &[Torrc("DataDirectoryGroupReadable 1\nControlSocket @/data/control RelaxDirModeCheck")]),
    ]);
}

#[test]
fn the_advice_in_a_warning_ends_that_warning() {
    let private = "tearless key new site; tearless key client site a --out site/authorized_clients;
        rm site/authorized_clients/*_private; chown -R nobody site";
    let [misnamed, misplaced, marked] = [
        "mv site/authorized_clients/a.auth site/authorized_clients/a",
        "mv site/authorized_clients/a.auth site",
        "sed -i 's/$/====/' site/authorized_clients/a.auth",
    ]
    .map(|fault| format!("{private}; {fault}"));
    #[rustfmt::skip]
    let cases: [Case<'_>; 7] = [
        ("KEYS; chmod 644 site/*secret_key", SITE, "lets others read it", &[ItsCommand]),
        ("KEYS; chown root site/*secret_key; chmod 644 site/*secret_key", SITE, "lets others read it", &[ItsCommand]),
        ("KEYS; touch site/tearless-private", SITE, "nobody can connect", &[ItsCommand]),
        ("install -d -o nobody keys", "ClientOnionAuthDir @/keys", "lets others see these keys", &[ItsCommand]),
        (&misnamed, SITE, "must end in .auth", &[Shell("mv site/authorized_clients/a site/authorized_clients/a.auth")]),
        (&misplaced, SITE, "belong in authorized_clients", &[Shell("mv site/a.auth site/authorized_clients")]),
        (&marked, SITE, "with no = after the key", &[Shell("sed -i s/=//g site/authorized_clients/a.auth")]),
    ];
    for (set_up, lines, warning, remedies) in cases {
        let Some(home) = Home::new() else { return };
        shell(home.path(), &set_up.replace("KEYS", KEYS));
        home.write_torrc(lines);
        home.follow(remedies[0], line_with(&home.start().unwrap(), warning));
        let log = home.start().unwrap();
        assert!(!log.contains(warning) && !log.contains("nobody can connect"), "{log}");
    }
}

#[test]
fn what_the_start_would_make_counts_as_made() {
    let Some(home) = Home::new() else { return };
    home.write_torrc(
        "Sandbox 1\nCacheDirectory @/data/cache\nLog warn file @/data/log\nPidFile @/data/cache/pid\n\
         ControlSocket @/run/control\nCookieAuthentication 1\nCookieAuthFile @/run/cookie\n\
         HiddenServiceDir @/data/site\nHiddenServicePort 80",
    );
    home.verify().unwrap();
    home.start().unwrap();
    // The killed daemon has left its socket, and a damaged file stops no start.
    shell(home.path(), "chmod 755 data; echo damaged >data/tearless-guards.json");
    home.verify().unwrap();
    home.start().unwrap();
}

#[test]
fn beside_a_running_daemon_only_a_strangers_port_is_a_fault() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let port = Ports::anywhere(1).unwrap();
    let lines =
        format!("ControlPort {}\nControlSocket @/control\nPidFile @/pid\n{SITE}", port.first());
    let _daemon = start_offline(Ours, home, &lines).unwrap();
    let verify = |more: &str| {
        let arguments = format!("--defaults-torrc /dev/null -f torrc --verify-config {more}");
        tearless(home, &Vec::from_iter(arguments.split_whitespace()), "")
    };
    verify("").unwrap();
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let refusal = verify(&format!("+ControlPort {}", stranger.local_addr().unwrap())).unwrap_err();
    assert!(refusal.contains("Stop it, or change ControlPort"), "{refusal}");
    let dns = |address| verify(&format!("DisableNetwork 0 DNSPort {address}"));
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    assert!(dns(udp.local_addr().unwrap()).unwrap_err().contains("Stop it, or change DNSPort"));
    tearless(home, &["status", "--data-directory", "data"], "").unwrap();
}

#[test]
fn the_advice_of_the_key_and_pass_commands_works() {
    const ADDRESS: &str = crate::harness::UNHOSTED;
    const PRIVATE: &str =
        "tearless key new site; tearless key client site a; mv a.auth site/authorized_clients";
    const BARE: &str = "tearless key new site; tearless key export site >bare";
    const DELEGATED: &str = "tearless key new site; tearless key delegate site online --days 1";
    const WALLET: &str = "echo DataDirectory $PWD/data >torrc";
    let pass = |action: &str| format!("tearless pass {action} --defaults-torrc /dev/null -f torrc");
    let [keep, list, forget] = [&format!("keep {ADDRESS}"), "list", "forget"].map(pass);
    let [in_memory, damaged] = [
        "echo OnionPassWallet memory >>torrc",
        "mkdir -m 700 data; echo damaged >data/tearless-wallet",
    ]
    .map(|fault| format!("{WALLET}; {fault}"));
    let [remove_line, erase] =
        [format!("sed -i /Wallet/d torrc; {keep}"), format!("{forget}; {list}")];
    #[rustfmt::skip]
    let cases: &[(&str, &str, &str, &[&str])] = &[
        (BARE, "tearless key import bare copy", "give --public or --private", &["tearless key import bare copy --public", "tearless key import bare other --private"]),
        (BARE, "tearless key delegate bare copy --days 1", "give --public or --private", &["tearless key delegate bare copy --days 1 --public", "tearless key delegate bare other --days 1 --private"]),
        (BARE, "tearless key address $(cat bare)", "put it in a file, or pipe it in with -", &["tearless key address bare", "tearless key address - <bare"]),
        (BARE, "cat bare bare | tearless key address -", "give one at a time", &["tearless key address - <bare"]),
        (BARE, "tearless key new site", "choose another place", &["tearless key new other"]),
        (BARE, "tearless key delegate site site --days 1", "choose another place", &["tearless key delegate site other --days 1"]),
        (BARE, "tearless key export site/hs_ed25519_public_key", "use its hs_ed25519_secret_key", &["tearless key export site/hs_ed25519_secret_key"]),
        (BARE, "tearless key client site .a", "use letters and digits", &["tearless key client site a-1_b.c@d"]),
        (BARE, "tearless key client x$(cut -c2- site/hostname)x.onion a", "check it for a slip", &["tearless key client $(cat site/hostname) a"]),
        (BARE, "tearless key delegate site online --days 300 --period-minutes 8", "ask for a shorter one", &["tearless key delegate site online --days 1 --period-minutes 8"]),
        (PRIVATE, "tearless key export site", "copy the whole directory with cp -a, or give --key-only", &["cp -a site copy; tearless key address copy", "tearless key export site --key-only"]),
        (PRIVATE, "tearless key delegate site online --days 1 --public", "leave out --public", &["tearless key delegate site online --days 1"]),
        (DELEGATED, "tearless key address online/tearless-delegation", "name its directory", &["tearless key address online"]),
        (DELEGATED, "tearless key export online", "use the key that made it", &["tearless key export site"]),
        (DELEGATED, "tearless key new online", "choose another place", &["tearless key new other"]),
        (DELEGATED, "tearless key new second; tearless key delegate second online --days 1", "choose another place", &["tearless key delegate second other --days 1"]),
        (&in_memory, &keep, "remove that line", &[&remove_line]),
        (&damaged, &list, "`tearless pass forget` erases it", &[&erase]),
    ];
    assert_commands_are_mended(cases);
}

/// A script that sets a fault up, a command that then fails, its advice, and scripts that follow that.
fn assert_commands_are_mended(cases: &[(&str, &str, &str, &[&str])]) {
    for (set_up, command, advice, remedies) in cases {
        let scratch = Scratch::new().unwrap();
        shell(scratch.path(), set_up);
        let said = shell(scratch.path(), &format!("if {{ {command}; }} 2>&1; then exit 1; fi"));
        assert!(said.contains(advice), "{command}: {said}");
        remedies.iter().for_each(|remedy| drop(shell(scratch.path(), remedy)));
    }
}

#[test]
fn faults_of_the_launch_and_of_the_disk() {
    let Some(_root) = Home::new() else { return };
    let set_up =
        format!("printf '{OFFLINE}DataDirectory disk/data\\n' >torrc; mkdir disk; chmod 755 .");
    let check = |rest: &str| format!("\"$0\" --defaults-torrc /dev/null --verify-config {rest}");
    // The mount ends with the command.
    let on =
        |mount: &str, rest: &str| format!("unshare -m sh -ec '{mount}; {}' \"$0\"", check(rest));
    let read_only = "mount -t tmpfs -o ro none disk";
    let open = "mount -t tmpfs -o mode=755 none disk; mkdir disk/data; mount -o remount,ro disk";
    let full = "mount -t tmpfs -o size=4k none disk; echo >disk/filler";
    let site = "-f torrc HiddenServiceDir disk/site HiddenServicePort 80";
    let elsewhere = "-f torrc DataDirectory data";
    let piped = |rest| format!("cat torrc | {}", check(rest));
    let pass = "tearless pass keep $(tearless key new site) --defaults-torrc /dev/null -f torrc";
    #[rustfmt::skip]
    assert_commands_are_mended(&[
        (&set_up, &check("-f absent"), "correct the path, or add --ignore-missing-torrc",
            &[&check("-f torrc"), "tearless --defaults-torrc torrc -f absent --verify-config --ignore-missing-torrc"]),
        (&set_up, &piped("-f /dev/stdin RunAsDaemon 1"), "Send it to -f - instead", &[&piped("-f - RunAsDaemon 1")]),
        (&set_up, "cat torrc | tearless --defaults-torrc /dev/stdin -f /dev/null --verify-config RunAsDaemon 1", "Put them in a file",
            &["tearless --defaults-torrc torrc -f /dev/null --verify-config RunAsDaemon 1"]),
        (&set_up, &format!("echo %include torrc >>torrc; {}", check("-f torrc")), "break the loop", &[&format!("sed -i /%include/d torrc; {}", check("-f torrc"))]),
        (&set_up, &format!("install -d -o nobody disk/data; {}", check("-f torrc")), "Run it as the owner, as with: sudo -u '#65534'", &[&check("-f torrc User nobody")]),
        (&set_up, &on(read_only, "-f torrc"), "Mount it there, or use a path that can be written",
            &[&on(read_only, elsewhere), &on("mkdir disk/data; mount -t tmpfs none disk/data", "-f torrc")]),
        (&set_up, &on(open, "-f torrc"), "Use a path that can be written", &[&on(open, elsewhere)]),
        (&set_up, &on(full, site), "the free space", &[&on(&format!("{full}; rm disk/filler"), site)]),
        (&set_up, &format!("echo User nobody >>torrc; {pass}"), "Start the daemon once, or add an OnionPassKeep line",
            &[&format!("echo OnionPassKeep $(cat site/hostname) >>torrc; chown nobody disk; {}", check("-f torrc"))]),
    ]);
}
