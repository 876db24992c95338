venv=/usr/lib/hpcpower/venv
units="hpcpowerd.service hpcpower-watchdog.service"

# Otherwise the holder and the plugin would go on limiting jobs, with no command left to release them.
stopped() {
    if grep -qs '^[^#]*store_url' /etc/hpcpower/hpcpower.toml; then
        echo "hpcpower: any budget stays in force, since another daemon may share the store" >&2
    elif [ -e /var/lib/hpcpower/lease.json ]; then
        echo "hpcpower: a budget was still enforced; releasing it" >&2
        (
            set -a
            if [ -e /etc/hpcpower/environment ]; then . /etc/hpcpower/environment; fi
            hpcpowerctl disable
        ) || true
    fi
}

delete_settings() {
    for name in hpcpower.toml environment collector.toml ca.pem; do
        # A collector on this host still needs the last two.
        case $name in collector.toml | ca.pem) [ -d /usr/lib/hpcpower-collector ] && continue ;; esac
        rm -f "/etc/hpcpower/$name"
    done
    rm -rf /etc/hpcpower/tls
    if [ -d /var/lib/hpcpower ]; then echo "hpcpower: keeping the job history in /var/lib/hpcpower" >&2; fi
}
