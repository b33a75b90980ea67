#!/bin/bash
# The steps of `cargo xtask systemd`, as root in its container. They follow docs/guide/install.md and
# docs/guide/move-from-tor.md, on a private network of Debian's tor under the public network's rules.
set -Eeuo pipefail
export DEBIAN_FRONTEND=noninteractive HOME=/root
cd /check
echo "127.0.0.1 localhost $HOSTNAME" >>/etc/hosts

trap 'echo "FAILED in line $LINENO: $BASH_COMMAND"
      journalctl --no-pager --lines 30 --unit tearless --unit tor@default' ERR

step() { echo "== ${SECONDS}s: $*"; }
# `! command` would never end a script.
fails() { if "$@"; then return 1; fi; }
eventually() {
    local deadline=$((SECONDS + 240))
    until "$@"; do
        ((SECONDS < deadline))
        sleep 1
    done
}
property() { systemctl show --value --property "$2" "$1"; }
has_property() { [ "$(property "$1" "$2")" = "$3" ]; }
logged() { journalctl --quiet --unit tearless --grep "$1" >/dev/null; }
# Each visit has a new circuit.
visit() {
    [ "$(curl --silent --max-time 30 --socks5-hostname "$RANDOM:$RANDOM@127.0.0.1:9150" "http://$1/")" = hello ]
}
# A visitor with an old descriptor would wait minutes for introduction points that are gone.
visit_afresh() {
    printf 'AUTHENTICATE\r\nSIGNAL NEWNYM\r\nQUIT\r\n' | busybox nc 127.0.0.1 9151 >/dev/null
    visit "$1"
}
is_healthy() { tearless status --check "$@" >/dev/null 2>&1; }
runs() { [ "$(readlink "/proc/$(property "$1" MainPID)/exe")" = "$2" ]; }
# Both programs keep tor's guards if the first guard of tor's is among those of the file given.
holds_tors_guard() {
    grep -qi "$(sed -n 's/^Guard in=default rsa_id=\([0-9A-F]*\).*/\1/p;T;q' /var/lib/tor/state)" "$1"
}

step "There is no way out, and systemd is process 1"
[ "$(ip -o link | cut -d: -f2)" = " lo" ]
[ "$(cat /proc/1/comm)" = systemd ]
systemctl --version | sed -n 1p
fails pgrep -x tor

step "Starting a private network, a site and a stock visitor"
dpkg-deb --extract new.deb lab
systemd-run --quiet --unit network --wait --property KillMode=process --pipe \
    /check/lab/usr/bin/tearless lab up /check/net --tor --public-rules --relays 6 --base-port 7000
grep -q '^DirAuthority ' net/network.torrc
network() { cat net/network.torrc && echo "TCPProxy haproxy 127.0.0.$1:7000"; }
mkdir www && echo hello >www/index.html
systemd-run --quiet busybox httpd -f -p 127.0.0.1:8080 -h /check/www
{ network 200 && printf 'DataDirectory /check/visitor\nSocksPort 9150\nControlPort 9151\n'; } >visitor.torrc
systemd-run --quiet tor --defaults-torrc /dev/null -f /check/visitor.torrc

step "Debian's tor hosts the site"
{ network 201 && printf 'HiddenServiceDir /var/lib/tor/site\nHiddenServicePort 80 8080\n'; } >>/etc/tor/torrc
systemctl unmask tor tor@default
systemctl start tor tor@default
eventually test -s /var/lib/tor/site/hostname
site=$(cat /var/lib/tor/site/hostname)
eventually visit "$site"

step "Installing starts and enables nothing"
apt-get install --yes --quiet ./new.deb >/dev/null
fails systemctl is-active --quiet tearless
fails systemctl is-enabled --quiet tearless
[ -z "$(systemd-analyze verify --man=no tearless.service 2>&1)" ]
sudo -u tearless tearless -f /etc/tearless/torrc --verify-config --hush

step "Checking tor's configuration while tor runs"
tearless --defaults-torrc /usr/share/tor/tor-service-defaults-torrc -f /etc/tor/torrc --verify-config --hush

step "Switching inside Debian's unit"
mkdir /etc/systemd/system/tor@default.service.d
# These are the guide's own lines.
sed -n '/^    \[Service\]/,/^$/s/^    //p' /usr/share/doc/tearless/guide/move-from-tor.md \
    >/etc/systemd/system/tor@default.service.d/override.conf
systemctl daemon-reload
systemctl restart tor@default
runs tor@default /usr/bin/tearless
eventually is_healthy
eventually visit_afresh "$site"
journalctl --quiet --unit tor@default --grep "Taking over the .* guards" >/dev/null
eventually holds_tors_guard /var/lib/tor/tearless-guards.json
is_healthy -f /etc/tor/torrc
echo "HiddenServiceOnionPass pow" >>/etc/tor/torrc
systemctl reload tor@default
eventually tearless pass rotate -f /etc/tor/torrc "$site"

step "Going back to tor"
sed -i /HiddenServiceOnionPass/d /etc/tor/torrc
systemctl revert tor@default
systemctl restart tor@default
runs tor@default /usr/bin/tor
eventually visit_afresh "$site"

step "Moving to Tearless's own unit, in the older package"
apt-get purge --yes --quiet tearless >/dev/null
dpkg --install older.deb >/dev/null
systemctl disable --now tor
eventually has_property tor@default ActiveState inactive
install -d -m 700 /var/lib/tearless
cp -a /var/lib/tor/site /var/lib/tor/state /var/lib/tearless/
chown -R tearless: /var/lib/tearless
{
    cat net/network.torrc
    echo "OutboundBindAddress 127.0.0.201"
    printf 'HiddenServiceDir /var/lib/tearless/site\nHiddenServicePort 80 localhost:8080\n'
    echo "HiddenServiceOnionPass pow"
} >>/etc/tearless/torrc
systemctl enable --now tearless
eventually is_healthy
eventually visit_afresh "$site"
eventually holds_tors_guard /var/lib/tearless/tearless-guards.json

step "Upgrading leaves the daemon running, and a restart keeps the address and the pass keys"
pid=$(property tearless MainPID)
kept=$(sha256sum /etc/tearless/torrc /var/lib/tearless/site/{hs_ed25519_secret_key,onion_pass/keys})
dpkg --install new.deb </dev/null | tee upgrade.log
grep -q "systemctl restart tearless" upgrade.log
has_property tearless MainPID "$pid"
has_property tearless NeedDaemonReload no
systemctl reload tearless
eventually is_healthy
visit "$site"
systemctl restart tearless
runs tearless /usr/bin/tearless
eventually is_healthy
eventually visit "$site"
sha256sum --check --quiet <<<"$kept"

step "Reloading adds a service, and fails on a mistake without harm"
pid=$(property tearless MainPID)
printf 'SocksPort 9250\nHiddenServiceDir /var/lib/tearless/second\nHiddenServicePort 80 8080\n' >>/etc/tearless/torrc
sed -i '/^SocksPort 0/d' /etc/tearless/torrc
systemctl reload tearless
eventually test -s /var/lib/tearless/second/hostname
eventually visit "$(cat /var/lib/tearless/second/hostname)"
systemctl reload tearless
for mistake in "SafeSocks maybe" "Log notice file /var/log/absent/log" "ControlPort 8080"; do
    cp /etc/tearless/torrc good.torrc
    echo "$mistake" >>/etc/tearless/torrc
    fails systemctl reload tearless
    cp good.torrc /etc/tearless/torrc
    systemctl reload tearless
done
logged "SafeSocks"
has_property tearless MainPID "$pid"
has_property tearless ActiveState active
eventually visit "$site"

step "A killed daemon comes back with its introduction points"
points() { find /var/lib/tearless/site/introduction_points -name '*.point' -printf '%i\n' | sort; }
before=$(points)
kill -KILL "$pid"
eventually has_property tearless NRestarts 1
eventually visit "$site"
[ -n "$(comm -12 <(echo "$before") <(points))" ]

step "The watchdog leaves a healthy daemon alone, and replaces a frozen one"
has_property tearless WatchdogUSec 2min
mkdir /etc/systemd/system/tearless.service.d
printf '[Service]\nWatchdogSec=20\n' >/etc/systemd/system/tearless.service.d/override.conf
systemctl daemon-reload
echo "Sandbox 1" >>/etc/tearless/torrc
systemctl restart tearless
eventually logged "The sandbox is on"
pid=$(property tearless MainPID)
sleep 30
has_property tearless MainPID "$pid"
kill -STOP "$pid"
eventually logged "Watchdog timeout"
eventually has_property tearless NRestarts 1
eventually is_healthy
eventually visit_afresh "$site"

step "Keys of root's under /etc serve, unless every user can read them"
tearless key new /etc/tearless/third >third
chgrp -R tearless /etc/tearless/third
chmod -R a+rX /etc/tearless/third
printf 'HiddenServiceDir /etc/tearless/third\nHiddenServicePort 80 8080\nHiddenServiceOnionPass pow\n' >>/etc/tearless/torrc
fails systemctl restart tearless
eventually logged "every user of this machine can read the secret key"
chmod 0440 /etc/tearless/third/hs_ed25519_secret_key
systemctl restart tearless
eventually visit "$(cat third)"

step "Purging stops the daemon and keeps the keys"
apt-get purge --yes --quiet tearless >/dev/null
fails pgrep -u tearless
fails test -e /etc/tearless/torrc
has_property tearless LoadState not-found
fails test -L /etc/systemd/system/multi-user.target.wants/tearless.service
test -s /var/lib/tearless/site/hs_ed25519_secret_key

echo "All steps passed."
