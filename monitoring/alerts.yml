# Prometheus alert rules for hpcpower. They expect one scrape job for each cluster, with a name that begins "hpcpower".
groups:
  - name: hpcpower
    rules:
      - alert: HpcpowerDown
        expr: up{job=~"hpcpower.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "hpcpowerd on {{ $labels.instance }} does not answer; see systemctl status hpcpowerd."

      - alert: HpcpowerNoneActing
        expr: count by (job) (up{job=~"hpcpower.*"}) unless on (job) (hpcpower_acting == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No daemon acts, so reservations are not refined and budget windows are not followed."

      - alert: HpcpowerSeveralActing
        expr: sum by (job) (hpcpower_acting) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Several daemons act on one cluster; give them the same store_url."

      - alert: HpcpowerQueueUnread
        expr: time() - hpcpower_last_poll_timestamp_seconds > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler's queue has not been read for five minutes; run hpcpowerctl doctor."

      - alert: HpcpowerOverBudget
        expr: hpcpower_power_watts > ignoring (domain) hpcpower_allowed_watts{domain="(machine)"}
          and ignoring (mode) hpcpower_mode{mode="enforce"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Power is above the enforced budget; hpcpowerctl budget show says when it will be met."

      - alert: HpcpowerJobsOverBudget
        expr: hpcpower_jobs_over_budget > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Pending jobs need more than the whole budget; hpcpowerctl budget show lists them."

      - alert: HpcpowerProblem
        expr: hpcpower_problem == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A lasting problem with {{ $labels.subject }}; see hpcpowerctl status."

      - alert: HpcpowerDisabled
        expr: hpcpower_mode{mode="disabled"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "hpcpower is disabled and holds no budget; see hpcpowerctl enable."

      - alert: HpcpowerNodesSilent
        expr: sum without (state) (hpcpower_nodes{state="silent"}) / sum without (state) (hpcpower_nodes) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the nodes have ceased to report; see hpcpowerctl nodes --stale."

      - alert: HpcpowerUpdatesRefused
        expr: rate(hpcpower_refused_updates_total[15m]) / rate(hpcpower_job_updates_total[15m]) > 0.5
          and increase(hpcpower_refused_updates_total[15m]) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The scheduler refuses most changes to jobs; run hpcpowerctl doctor."

      - alert: HpcpowerBoundsTooLow
        expr: hpcpower_prediction_bound_coverage_ratio < 0.85 and hpcpower_prediction_scored_jobs >= 200
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "Under 85% of recent jobs stayed within their 95% bound; the workload may have changed."
