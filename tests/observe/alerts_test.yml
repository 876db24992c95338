# For `promtool test rules`. Each rule has a case in which it fires, and a near miss in which it does not.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a lone daemon stops, and so does the standby of a pair
    interval: 1m
    input_series:
      - {series: 'up{job="hpcpower", instance="a"}', values: "1x5 0x20"}
      - {series: 'hpcpower_acting{job="hpcpower", instance="a"}', values: "1x5 stale"}
      - {series: 'up{job="hpcpower-pair", instance="b"}', values: "1x25"}
      - {series: 'hpcpower_acting{job="hpcpower-pair", instance="b"}', values: "1x25"}
      - {series: 'up{job="hpcpower-pair", instance="c"}', values: "1x5 0x20"}
      - {series: 'up{job="node", instance="d"}', values: "0x25"}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 8m, exp_samples: []}
      - expr: &firing count by (alertname, job, instance, subject) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="HpcpowerDown", job="hpcpower", instance="a"}', value: 1}
          - {labels: '{alertname="HpcpowerDown", job="hpcpower-pair", instance="c"}', value: 1}
          - {labels: '{alertname="HpcpowerNoneActing", job="hpcpower"}', value: 1}

  - name: two act on one cluster, and one on another
    interval: 1m
    input_series:
      - {series: 'hpcpower_acting{job="split", instance="a"}', values: "1x10"}
      - {series: 'hpcpower_acting{job="split", instance="b"}', values: "1x10"}
      - {series: 'hpcpower_acting{job="sound", instance="c"}', values: "1x10"}
      - {series: 'hpcpower_acting{job="sound", instance="d"}', values: "0x10"}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="HpcpowerSeveralActing", job="split"}', value: 1}]

  - name: over the budget counts only where it is enforced
    interval: 1m
    input_series:
      - {series: 'hpcpower_power_watts{job="over"}', values: "1100x10"}
      - {series: 'hpcpower_allowed_watts{job="over", domain="(machine)"}', values: "1000x10"}
      - {series: 'hpcpower_mode{job="over", mode="enforce"}', values: "1x10"}
      - {series: 'hpcpower_power_watts{job="shadow"}', values: "1100x10"}
      - {series: 'hpcpower_allowed_watts{job="shadow", domain="(machine)"}', values: "1000x10"}
      - {series: 'hpcpower_mode{job="shadow", mode="enforce"}', values: "0x10"}
      - {series: 'hpcpower_power_watts{job="under"}', values: "900x10"}
      - {series: 'hpcpower_allowed_watts{job="under", domain="(machine)"}', values: "1000x10"}
      - {series: 'hpcpower_allowed_watts{job="under", domain="rack"}', values: "500x10"}
      - {series: 'hpcpower_mode{job="under", mode="enforce"}', values: "1x10"}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="HpcpowerOverBudget", job="over"}', value: 1}]

  - name: lasting faults, beside a sound daemon
    interval: 1m
    input_series:
      - {series: 'hpcpower_last_poll_timestamp_seconds{job="bad"}', values: "0x400"}
      - {series: 'hpcpower_last_poll_timestamp_seconds{job="good"}', values: "0+60x400"}
      - {series: 'hpcpower_jobs_over_budget{job="bad"}', values: "1x400"}
      - {series: 'hpcpower_jobs_over_budget{job="good"}', values: "0x360 1x40"}
      - {series: 'hpcpower_problem{job="bad", subject="holder"}', values: "1x400"}
      - {series: 'hpcpower_problem{job="good", subject="holder"}', values: "_x395 1x5"}
      - {series: 'hpcpower_mode{job="bad", mode="disabled"}', values: "1x400"}
      - {series: 'hpcpower_mode{job="good", mode="disabled"}', values: "0x400"}
      - {series: 'hpcpower_nodes{job="bad", state="silent"}', values: "11x400"}
      - {series: 'hpcpower_nodes{job="bad", state="reporting"}', values: "89x400"}
      - {series: 'hpcpower_nodes{job="good", state="silent"}', values: "9x400"}
      - {series: 'hpcpower_nodes{job="good", state="reporting"}', values: "91x400"}
      - {series: 'hpcpower_nodes{job="unmetered", state="silent"}', values: "0x400"}
      - {series: 'hpcpower_nodes{job="unmetered", state="reporting"}', values: "0x400"}
      - {series: 'hpcpower_job_updates_total{job="bad"}', values: "0+10x400"}
      - {series: 'hpcpower_refused_updates_total{job="bad"}', values: "0+8x400"}
      - {series: 'hpcpower_job_updates_total{job="good"}', values: "0+10x400"}
      - {series: 'hpcpower_refused_updates_total{job="good"}', values: "0+2x400"}
      - {series: 'hpcpower_prediction_bound_coverage_ratio{job="bad"}', values: "0.8x400"}
      - {series: 'hpcpower_prediction_scored_jobs{job="bad"}', values: "500x400"}
      - {series: 'hpcpower_prediction_bound_coverage_ratio{job="good"}', values: "0.8x400"}
      - {series: 'hpcpower_prediction_scored_jobs{job="good"}', values: "10x400"}
    promql_expr_test:
      - expr: *firing
        eval_time: 400m
        exp_samples:
          - {labels: '{alertname="HpcpowerQueueUnread", job="bad"}', value: 1}
          - {labels: '{alertname="HpcpowerJobsOverBudget", job="bad"}', value: 1}
          - {labels: '{alertname="HpcpowerProblem", job="bad", subject="holder"}', value: 1}
          - {labels: '{alertname="HpcpowerDisabled", job="bad"}', value: 1}
          - {labels: '{alertname="HpcpowerNodesSilent", job="bad"}', value: 1}
          - {labels: '{alertname="HpcpowerUpdatesRefused", job="bad"}', value: 1}
          - {labels: '{alertname="HpcpowerBoundsTooLow", job="bad"}', value: 1}
