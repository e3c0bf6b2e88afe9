# Each alert fires for the run `sick`, and for no other.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'repertory_start_time_seconds{run="sick"}', values: 100x4 stale}
      - {series: 'repertory_end_time_seconds{run="sick"}', values: 0x4 stale}
      - {series: 'repertory_start_time_seconds{run="well"}', values: 100x20}
      - {series: 'repertory_end_time_seconds{run="well"}', values: 0x20}
      - {series: 'repertory_start_time_seconds{run="ended"}', values: 100x4 stale}
      - {series: 'repertory_end_time_seconds{run="ended"}', values: 0x3 220 stale}
      - {series: 'repertory_start_time_seconds{run="resumed", instance="a"}', values: 100x2 stale}
      - {series: 'repertory_end_time_seconds{run="resumed", instance="a"}', values: 0x2 stale}
      - {series: 'repertory_start_time_seconds{run="resumed", instance="b"}', values: _x5 250x2 stale}
      - {series: 'repertory_end_time_seconds{run="resumed", instance="b"}', values: _x5 0 0 310 stale}
      - {series: 'repertory_run_info{run="sick", status="failed"}', values: _x4 1 stale}
      - {series: 'repertory_run_info{run="well", status="failed"}', values: 1 stale}
      - {series: 'repertory_run_info{run="well", status="running"}', values: _ 1x19}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryDriverDied
        exp_alerts:
          - exp_labels: {severity: critical, run: sick}
            exp_annotations: {summary: "The driver of run sick has died, or is out of reach"}
      - eval_time: 10m
        alertname: RepertoryRunFailed
        exp_alerts:
          - exp_labels: {severity: critical, run: sick}
            exp_annotations: {summary: Run sick has failed}
  - interval: 30s
    input_series:
      - {series: 'repertory_updates_total{run="sick"}', values: 0+100x4 400x16}
      - {series: 'repertory_updates_total{run="well"}', values: 0+100x20}
      - {series: 'repertory_updates_total{run="warming"}', values: 0x20}
      - {series: 'repertory_updates_total{run="resting"}', values: 0+100x4 400x16}
      - {series: 'repertory_run_info{run="resting", status="paused"}', values: 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryLearnerStalled
        exp_alerts:
          - exp_labels: {severity: critical, run: sick}
            exp_annotations: {summary: Run sick has stopped making updates}
  - interval: 30s
    input_series:
      - {series: 'repertory_actors{run="sick"}', values: 2 0x20}
      - {series: 'repertory_actors{run="well"}', values: 0x4 2x16}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryNoActors
        exp_alerts:
          - exp_labels: {severity: critical, run: sick}
            exp_annotations: {summary: Run sick has no actor at work}
  - interval: 30s
    input_series:
      - {series: 'repertory_shard_up{run="sick", shard="1"}', values: 1x10 0x10}
      - {series: 'repertory_shard_up{run="well", shard="1"}', values: 1x19 0}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryShardDown
        exp_alerts:
          - exp_labels: {severity: warning, run: sick, shard: "1"}
            exp_annotations: {summary: Shard 1 of run sick does not answer}
  - interval: 30s
    input_series:
      - {series: 'repertory_checkpoint_age_seconds{run="sick"}', values: 1500+30x20}
      - {series: 'repertory_checkpoint_age_seconds{run="well"}', values: 20x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations: {summary: Run sick has saved no checkpoint for half an hour}
  - interval: 30s
    input_series:
      - {series: 'repertory_replay_save_age_seconds{run="sick"}', values: 1500+30x20}
      - {series: 'repertory_replay_save_age_seconds{run="well"}', values: 290x20}
      - {series: 'repertory_mirror_age_seconds{run="sick"}', values: 1500+30x20}
      - {series: 'repertory_mirror_age_seconds{run="well"}', values: 20x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryReplaySaveOld
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations:
              summary: Run sick has not saved its whole replay buffer for half an hour
      - eval_time: 10m
        alertname: RepertoryMirrorBehind
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations: {summary: The mirror of run sick is over half an hour behind}
  - interval: 30s
    input_series:
      - {series: 'repertory_policy_lag_updates{run="sick"}', values: 5000x20}
      - {series: 'repertory_policy_lag_updates{run="well"}', values: 5000x20}
      - {series: 'repertory_updates_total{run="sick"}', values: 0+3000x20}
      - {series: 'repertory_updates_total{run="well"}', values: 0+300000x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: RepertoryPolicyLagHigh
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations: {summary: Actors of run sick act on weights over 30 s old}
