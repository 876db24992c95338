venv=/usr/lib/hpcpower-collector/venv
units=hpcpower-collector.service

# The unit has already restored any caps.
stopped() { rm -rf /run/hpcpower-collector; }

delete_settings() {
    rm -rf /var/lib/hpcpower-collector
    # A daemon on this host keeps these for its other nodes.
    if [ ! -d /etc/hpcpower/tls ]; then rm -f /etc/hpcpower/collector.toml /etc/hpcpower/ca.pem; fi
}
