# A pool is a `namespace` and a `job`; each `instance` is a picker replica.
# Rules on traffic need 0.1 requests a second, so that an idle pool or a health check raises nothing.
# docs/reference/metrics.md says what to do about each alert.
groups:
  - name: picker
    rules:
      - alert: PickerBlindToKvEvents
        # A stream that is down, or one that is up and silent while the pod fills whole new blocks.
        # A prompt that was cached in full stores nothing, so silence alone proves nothing.
        expr: |
          (
            min by (namespace, job, endpoint) (picker_kv_events_connected) == 0
            or
            (
              min by (namespace, job, endpoint) (rate(picker_kv_event_batches_total[5m])) == 0
              and
              sum by (namespace, job, endpoint) (
                rate(picker_prompt_tokens_total[5m]) - rate(picker_predicted_cached_tokens_total[5m])
              )
              / sum by (namespace, job, endpoint) (rate(picker_requests_total[5m]) > 0)
              > 2 * max by (namespace, job, endpoint) (picker_pod_block_size_tokens)
            )
          )
          and on (namespace, job)
          sum by (namespace, job) (rate(picker_decisions_total[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: No KV events from {{ $labels.endpoint }}, so routing guesses what it holds.
          action: Check vLLM's --kv-events-config, and that the picker can reach the event port.

      - alert: PickerBlindToPrompts
        # Media, other routes and bad requests are left out: no repair would give those token ids.
        expr: |
          sum by (namespace, job) (
            rate(picker_token_fallbacks_total{
              cause=~"pod_(timeout|error|denied|busy)|unknown_model|busy|behind|internal_error"
            }[5m])
          )
          / (sum by (namespace, job) (rate(picker_decisions_total[5m])) > 0.1)
          > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get no token ids, so KV events cannot
            route them.
          action: Find the cause in picker_token_fallbacks_total and in the picker's log.

      - alert: PickerPredictionDrift
        # The gauge keeps its last value long after traffic stops, hence the guard on each replica.
        expr: |
          max by (namespace, job) (
            picker_prediction_error_ratio
            and on (namespace, job, instance)
            sum by (namespace, job, instance) (rate(picker_predictions_total[5m])) > 0.1
          ) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Predicted cache hits are off by {{ $value | humanizePercentage }} of prompt tokens.
          action: See in picker_predictions_total which way they err, then check events and tokens.

      - alert: PickerSpilling
        expr: |
          sum by (namespace, job) (rate(picker_spills_total[5m]))
          / (sum by (namespace, job) (rate(picker_decisions_total[5m])) > 0.1)
          > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests are turned away from the pod that suits
            them best.
          action: Add pods, or raise --overload-threshold if the pods have no queue.

      - alert: PickerProblem
        # The picker's own checks, less those that another rule covers. A large pool has no counters
        # for each pod, and so no other rule finds one silent pod in it.
        expr: |
          max by (namespace, job, check) (
            picker_findings{
              severity="problem", check!~"no_events|silent_events|token_fallback|stale_pool"
            }
            or
            picker_findings{check="silent_events"}
            and on (namespace, job, instance) picker_kv_event_batches_total{endpoint="other"}
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The picker finds {{ $labels.check }} ({{ $value }} standing).
          action: Open /status on the picker's metrics port, which names the pods and the fix.

      - alert: PickerDiscoveryStale
        # A healthy watch is renewed every 10 s, whether or not anything changes.
        expr: max by (namespace, job, instance) (picker_discovery_age_seconds) > 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} routes on a pool that is {{ $value | humanizeDuration }} old.
          action: Read the picker's log, which names the API server's error.
