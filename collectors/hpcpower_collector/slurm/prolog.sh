#!/bin/sh
# Slurm Prolog: tells hpcpower-collector that a job starts here, and with which GPUs.
# The optional argument is the collector's notice_dir. A failed prolog drains the node, so this always exits 0.
(
    PATH=/usr/bin:/bin
    umask 077
    folder=${1:-/run/hpcpower-collector}/${SLURMD_NODENAME:?}
    notice=$folder/${SLURM_JOB_ID:?}
    [ -d "$folder" ] || mkdir -p "$folder"
    read -r uptime _ </proc/uptime
    printf 'started=%s\ncpus=%s\ngpus=%s\nvisible=%s\nsluid=%s\n' "$uptime" "$SLURM_JOB_CPUS_PER_NODE" \
        "$SLURM_JOB_GPUS" "$CUDA_VISIBLE_DEVICES" "$SLURM_JOB_SLUID" >"$notice.draft" &&
        mv -f "$notice.draft" "$notice.start"
) >/dev/null 2>&1
exit 0
