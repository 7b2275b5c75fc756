# Alert rules for the metrics of a walq store. docs/runbook.md says what to do about each.
groups:
  - name: walq
    rules:
      - alert: WalqDeadLetters
        expr: walq_messages{state="dead"} > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} dead letters in {{ $labels.queue }}"

      # A queue that holds failures routed to it. Change the pattern to match your names.
      - alert: WalqQuarantine
        expr: sum without (state) (walq_messages{queue=~".*quarantine.*"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} messages in {{ $labels.queue }}"

      - alert: WalqDeadLettersDropped
        expr: increase(walq_dead_dropped_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The box of {{ $labels.queue }} is at its cap and drops letters"

      # Queues that are meant to have no consumer are left out by name.
      - alert: WalqBacklogAgeing
        expr: walq_oldest_ready_age_seconds{queue!~".*(quarantine|delay).*"} > 900
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A message in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}"

      - alert: WalqDiskBudgetNearlyFull
        expr: walq_disk_bytes / walq_disk_budget_bytes > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The store uses {{ $value | humanizePercentage }} of its disk budget"

      - alert: WalqStoreFull
        expr: walq_store_full == 1
        labels:
          severity: critical
        annotations:
          summary: The store has no room and refuses new messages

      - alert: WalqStoreFailed
        expr: walq_store_failed == 1
        labels:
          severity: critical
        annotations:
          summary: A write or sync failed, and the store takes no changes until it is reopened
