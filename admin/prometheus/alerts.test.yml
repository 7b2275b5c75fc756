# Run with: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'walq_messages{queue="jobs",state="ready"}', values: 7x30 }
      - { series: 'walq_messages{queue="jobs",state="dead"}', values: 0x9 3x20 }
      - { series: 'walq_messages{queue="jobs.quarantine",state="ready"}', values: 0x9 2x20 }
      - { series: 'walq_dead_dropped_total{queue="jobs"}', values: 4x9 5+1x20 }
      - { series: 'walq_oldest_ready_age_seconds{queue="jobs"}', values: 60x9 1200x20 }
      - { series: 'walq_oldest_ready_age_seconds{queue="jobs.quarantine"}', values: 5000x30 }
      - { series: walq_disk_budget_bytes, values: 100x30 }
      - { series: walq_disk_bytes, values: 60x9 95x20 }
      - { series: walq_store_full, values: 0x9 1x20 }
      - { series: walq_store_failed, values: 0x9 1x20 }
    promql_expr_test:
      # Nothing is pending or firing while the store is healthy.
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
    alert_rule_test:
      - alertname: WalqDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: jobs, state: dead }
            exp_annotations: { summary: 3 dead letters in jobs }
      - alertname: WalqQuarantine
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: jobs.quarantine }
            exp_annotations: { summary: 2 messages in jobs.quarantine }
      - alertname: WalqDeadLettersDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: jobs }
            exp_annotations: { summary: The box of jobs is at its cap and drops letters }
      - alertname: WalqBacklogAgeing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: jobs }
            exp_annotations: { summary: A message in jobs has waited 20m 0s }
      - alertname: WalqDiskBudgetNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: The store uses 95% of its disk budget }
      - alertname: WalqStoreFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: The store has no room and refuses new messages }
      - alertname: WalqStoreFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A write or sync failed, and the store takes no changes until it is reopened
