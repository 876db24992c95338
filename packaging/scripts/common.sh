
# Packages never enable or start a service: nothing happens until an administrator has configured it.

systemd_runs() { [ -d /run/systemd/system ]; }

forget_bytecode() {
    if [ -d "$venv" ]; then find "$venv" -name __pycache__ -prune -exec rm -r {} +; fi
}

# The units cannot write bytecode, and would compile every library at each start.
installed() {
    "$venv/bin/python" -I -W ignore -m compileall -q -j 0 "$venv/lib" || true
    if systemd_runs; then
        systemctl --system daemon-reload || true
        for unit in $units; do $control try-restart "$unit" || true; done
    fi
}

removing() {
    for unit in $units; do
        if systemd_runs; then $control stop "$unit" || true; fi
        if command -v systemctl >/dev/null; then systemctl --no-reload --quiet disable "$unit" || true; fi
    done
    stopped
    forget_bytecode
}

removed() {
    if systemd_runs; then systemctl --system daemon-reload || true; fi
}

purged() {
    delete_settings
    if [ -d /etc/hpcpower ]; then rmdir --ignore-fail-on-non-empty /etc/hpcpower; fi
}
