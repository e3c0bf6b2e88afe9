groups:
  - name: repertory
    rules:
      - alert: RepertoryDriverDied
        # Its last start has no end after it, and it no longer answers. A resume clears this.
        expr: >-
          max by (run) (max_over_time(repertory_start_time_seconds[6h]))
          > max by (run) (max_over_time(repertory_end_time_seconds[6h]))
          unless on (run) repertory_start_time_seconds
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "The driver of run {{ $labels.run }} has died, or is out of reach"}
      - alert: RepertoryRunFailed
        expr: >-
          max by (run) (max_over_time(repertory_run_info{status="failed"}[15m]))
          unless on (run) repertory_run_info{status!="failed"}
        labels: {severity: critical}
        annotations: {summary: "Run {{ $labels.run }} has failed"}
      - alert: RepertoryLearnerStalled
        # A run that is still filling its replay buffer has made no update yet, and is not stalled.
        expr: >-
          increase(repertory_updates_total[2m]) == 0 and repertory_updates_total > 0
          unless on (run) repertory_run_info{status="paused"}
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Run {{ $labels.run }} has stopped making updates"}
      - alert: RepertoryNoActors
        expr: repertory_actors == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Run {{ $labels.run }} has no actor at work"}
      - alert: RepertoryShardDown
        expr: repertory_shard_up == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Shard {{ $labels.shard }} of run {{ $labels.run }} does not answer"}
      - alert: RepertoryCheckpointOld
        expr: >-
          repertory_checkpoint_age_seconds > 1800
          unless on (run) repertory_run_info{status="paused"}
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Run {{ $labels.run }} has saved no checkpoint for half an hour"}
      - alert: RepertoryReplaySaveOld
        expr: repertory_replay_save_age_seconds > 1800
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has not saved its whole replay buffer for half an hour"
      - alert: RepertoryMirrorBehind
        expr: >-
          repertory_mirror_age_seconds > 1800
          unless on (run) repertory_run_info{status="paused"}
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The mirror of run {{ $labels.run }} is over half an hour behind"}
      - alert: RepertoryPolicyLagHigh
        # The lag in seconds, since a GPU makes many times the updates of a CPU.
        expr: repertory_policy_lag_updates / (rate(repertory_updates_total[2m]) > 0) > 30
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Actors of run {{ $labels.run }} act on weights over 30 s old"}
