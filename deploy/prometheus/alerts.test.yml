# Each alert fires for the run `sick`, and for no other.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'repertory_updates_total{run="sick"}', values: 0+100x4 400x16}
      - {series: 'repertory_updates_total{run="well"}', values: 0+100x20}
      - {series: 'repertory_updates_total{run="warming"}', values: 0x20}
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
            exp_annotations: {summary: Run sick has not saved all of replay for half an hour}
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
