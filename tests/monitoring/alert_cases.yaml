# For `promtool test rules`. Samples are a minute apart, so `0+60x30` is one a second for 30 minutes.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy pool with two replicas
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_decisions_total{job="a", instance="2"}', values: 0+60x30}
      - {series: 'picker_requests_total{job="a", instance="1", endpoint="p"}', values: 0+60x30}
      - {series: 'picker_prompt_tokens_total{job="a", instance="1", endpoint="p"}', values: 0+60000x30}
      - {series: 'picker_predicted_cached_tokens_total{job="a", instance="1", endpoint="p"}', values: 0+30000x30}
      - {series: 'picker_pod_block_size_tokens{job="a", instance="1", endpoint="p"}', values: 16x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 1x30}
      - {series: 'picker_kv_event_batches_total{job="a", instance="1", endpoint="p"}', values: 0+60x30}
      - {series: 'picker_token_fallbacks_total{job="a", instance="1", cause="pod_timeout"}', values: 0+20x30}
      - {series: 'picker_spills_total{job="a", instance="1", endpoint="p"}', values: 0+5x30}
      - {series: 'picker_predictions_total{job="a", instance="1", outcome="exact"}', values: 0+60x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="1"}', values: 0.06x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="2"}', values: 0.06x30}
      - {series: 'picker_predictions_total{job="a", instance="2", outcome="exact"}', values: 0+60x30}
      - {series: 'picker_discovery_age_seconds{job="a", instance="1"}', values: 40x30}
      - {series: 'picker_discovery_age_seconds{job="a", instance="2"}', values: 40x30}
    promql_expr_test: &never
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a pool with one bad health check a minute, beside two busy ones
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{namespace="n", job="a", instance="1"}', values: 0+1x30}
      - {series: 'picker_decisions_total{namespace="n", job="b", instance="1"}', values: 0+60x30}
      - {series: 'picker_decisions_total{namespace="m", job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_predictions_total{namespace="n", job="b", instance="1"}', values: 0+60x30}
      - {series: 'picker_predictions_total{namespace="m", job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_predictions_total{namespace="n", job="a", instance="1"}', values: 0+1x30}
      - {series: 'picker_prediction_error_ratio{namespace="n", job="a", instance="1"}', values: 0.9x30}
      - {series: 'picker_kv_events_connected{namespace="n", job="a", instance="1", endpoint="p"}', values: 0x30}
      - {series: 'picker_token_fallbacks_total{namespace="n", job="a", instance="1", cause="pod_error"}', values: 0+1x30}
      - {series: 'picker_spills_total{namespace="n", job="a", instance="1", endpoint="p"}', values: 0+1x30}
    promql_expr_test: *never

  - name: a pool with no requests, whose gauges keep their last values
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 500x30}
      - {series: 'picker_predictions_total{job="a", instance="1", outcome="high"}', values: 500x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="1"}', values: 0.9x30}
      - {series: 'picker_spills_total{job="a", instance="1", endpoint="p"}', values: 400x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 1x30}
      - {series: 'picker_kv_event_batches_total{job="a", instance="1", endpoint="p"}', values: 90x30}
    promql_expr_test: *never

  - name: short troubles that pass
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 1x5 0x4 1x19}
      - {series: 'picker_token_fallbacks_total{job="a", instance="1", cause="pod_error"}', values: 0x5 0+60x3 180x20}
      - {series: 'picker_spills_total{job="a", instance="1", endpoint="p"}', values: 0x5 0+60x3 180x20}
      - {series: 'picker_predictions_total{job="a", instance="1", outcome="low"}', values: 0+60x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="1"}', values: 0.5x9 0.02x20}
      - {series: 'picker_discovery_age_seconds{job="a", instance="1"}', values: 5 5 65 125 5x26}
    promql_expr_test: *never

  - name: one replica loses one pod's events
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 1x30}
      - {series: 'picker_kv_events_connected{job="a", instance="2", endpoint="p"}', values: 0x19 1x10}
      - {series: 'picker_kv_events_connected{job="a", instance="2", endpoint="q"}', values: 1x30}
    alert_rule_test:
      - alertname: PickerBlindToKvEvents
        eval_time: 15m
        exp_alerts: &no_events
          - exp_labels: {job: a, endpoint: p, severity: warning}
            exp_annotations:
              summary: No KV events from p, so routing guesses what it holds.
              action: Check vLLM's --kv-events-config, and that the picker can reach the event port.
      - {alertname: PickerBlindToKvEvents, eval_time: 21m, exp_alerts: []}

  - name: two streams are up and silent, but only p gets new content
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+120x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 1x30}
      - {series: 'picker_kv_event_batches_total{job="a", instance="1", endpoint="p"}', values: 90x30}
      - {series: 'picker_requests_total{job="a", instance="1", endpoint="p"}', values: 0+60x30}
      - {series: 'picker_prompt_tokens_total{job="a", instance="1", endpoint="p"}', values: 0+60000x30}
      - {series: 'picker_predicted_cached_tokens_total{job="a", instance="1", endpoint="p"}', values: 0+30000x30}
      - {series: 'picker_pod_block_size_tokens{job="a", instance="1", endpoint="p"}', values: 16x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="q"}', values: 1x30}
      - {series: 'picker_kv_event_batches_total{job="a", instance="1", endpoint="q"}', values: 90x30}
      - {series: 'picker_requests_total{job="a", instance="1", endpoint="q"}', values: 0+60x30}
      - {series: 'picker_prompt_tokens_total{job="a", instance="1", endpoint="q"}', values: 0+60000x30}
      - {series: 'picker_predicted_cached_tokens_total{job="a", instance="1", endpoint="q"}', values: 0+53760x30}
      - {series: 'picker_pod_block_size_tokens{job="a", instance="1", endpoint="q"}', values: 128x30}
    alert_rule_test:
      - {alertname: PickerBlindToKvEvents, eval_time: 15m, exp_alerts: *no_events}

  - name: pods of a refuse to tokenise, while b gets images and c has no local tokenizer
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_token_fallbacks_total{job="a", instance="1", cause="pod_denied"}', values: 0+30x30}
      - {series: 'picker_decisions_total{job="b", instance="1"}', values: 0+60x30}
      - {series: 'picker_token_fallbacks_total{job="b", instance="1", cause="media"}', values: 0+60x30}
      - {series: 'picker_decisions_total{job="c", instance="1"}', values: 0+60x30}
      - {series: 'picker_token_fallbacks_total{job="c", instance="1", cause="no_tokenizer"}', values: 0+60x30}
    alert_rule_test:
      - alertname: PickerBlindToPrompts
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: 50% of requests get no token ids, so KV events cannot route them.
              action: Find the cause in picker_token_fallbacks_total and in the picker's log.

  - name: predictions drift on one replica
    interval: 1m
    input_series:
      - {series: 'picker_predictions_total{job="a", instance="1", outcome="exact"}', values: 0+60x30}
      - {series: 'picker_predictions_total{job="a", instance="2", outcome="high"}', values: 0+60x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="1"}', values: 0x30}
      - {series: 'picker_prediction_error_ratio{job="a", instance="2"}', values: 0.15x30}
    alert_rule_test:
      - alertname: PickerPredictionDrift
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Predicted cache hits are off by 15% of prompt tokens.
              action: See in picker_predictions_total which way they err, then check events and tokens.

  - name: a small pool spills beside a large one
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{namespace="n", job="a", instance="1"}', values: 0+60x30}
      - {series: 'picker_decisions_total{namespace="n", job="a", instance="2"}', values: 0+60x30}
      - {series: 'picker_spills_total{namespace="n", job="a", instance="1", endpoint="p"}', values: 0+6x30}
      - {series: 'picker_spills_total{namespace="n", job="a", instance="2", endpoint="p"}', values: 0+6x30}
      - {series: 'picker_decisions_total{namespace="m", job="a", instance="1"}', values: 0+6000x30}
    alert_rule_test:
      - alertname: PickerSpilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: "n", job: a, severity: warning}
            exp_annotations:
              summary: 10% of requests are turned away from the pod that suits them best.
              action: Add pods, or raise --overload-threshold if the pods have no queue.

  - name: one replica loses the API server, with no traffic
    interval: 1m
    input_series:
      - {series: 'picker_discovery_age_seconds{job="a", instance="1"}', values: 5x30}
      - {series: 'picker_discovery_age_seconds{job="a", instance="2"}', values: 5+60x9 5x20}
    alert_rule_test:
      - alertname: PickerDiscoveryStale
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: a, instance: "2", severity: warning}
            exp_annotations:
              summary: 2 routes on a pool that is 4m 5s old.
              action: Read the picker's log, which names the API server's error.
      - {alertname: PickerDiscoveryStale, eval_time: 11m, exp_alerts: []}

  - name: two pods report no cached tokens until they are repaired, with no traffic
    interval: 1m
    input_series:
      - {series: 'picker_findings{job="a", instance="1", check="no_cached_tokens", severity="problem"}', values: 2x14 0x15}
      - {series: 'picker_findings{job="a", instance="2", check="no_cached_tokens", severity="problem"}', values: 2x14 0x15}
      - {series: 'picker_findings{job="a", instance="1", check="lost_events", severity="problem"}', values: 0x7 1x5 0x16}
      - {series: 'picker_findings{job="a", instance="1", check="no_events", severity="problem"}', values: 1x30}
      - {series: 'picker_findings{job="a", instance="1", check="no_replay", severity="advice"}', values: 3x30}
    alert_rule_test:
      - alertname: PickerProblem
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: a, check: no_cached_tokens, severity: warning}
            exp_annotations:
              summary: The picker finds no_cached_tokens (2 standing).
              action: Open /status on the picker's metrics port, which names the pods and the fix.
      - {alertname: PickerProblem, eval_time: 16m, exp_alerts: []}

  - name: in a large pool, one pod's events are down and another's are silent
    interval: 1m
    input_series:
      - {series: 'picker_decisions_total{job="a", instance="1"}', values: 0+6000x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="p"}', values: 0x30}
      - {series: 'picker_kv_events_connected{job="a", instance="1", endpoint="other"}', values: 1x30}
      - {series: 'picker_kv_event_batches_total{job="a", instance="1", endpoint="other"}', values: 0+6000x30}
      - {series: 'picker_findings{job="a", instance="1", check="silent_events", severity="problem"}', values: 1x30}
      # An ordinary pool has the other alert for this.
      - {series: 'picker_findings{job="b", instance="1", check="silent_events", severity="problem"}', values: 1x30}
    alert_rule_test:
      - {alertname: PickerBlindToKvEvents, eval_time: 15m, exp_alerts: *no_events}
      - alertname: PickerProblem
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, check: silent_events, severity: warning}
            exp_annotations:
              summary: The picker finds silent_events (1 standing).
              action: Open /status on the picker's metrics port, which names the pods and the fix.
