#!/bin/sh
# Slurm Epilog: tells hpcpower-collector that a job has left this node.
# The optional argument is the collector's notice_dir. A failed epilog drains the node, so this always exits 0.
(
    PATH=/usr/bin:/bin
    umask 077
    folder=${1:-/run/hpcpower-collector}/${SLURMD_NODENAME:?}
    notice=$folder/${SLURM_JOB_ID:?}
    read -r uptime _ </proc/uptime
    printf 'ended=%s\n' "$uptime" >>"$notice.start"
    mv -f "$notice.start" "$notice.end"
    # A running collector removes these at once. Without one they would pile up.
    find "$folder" -maxdepth 1 \( -name '*.end' -o -name '*.draft' \) -mmin +10 -delete
) >/dev/null 2>&1
exit 0
