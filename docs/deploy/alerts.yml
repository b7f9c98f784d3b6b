groups:
  - name: flowguard
    rules:
      - alert: FlowGuardCampaign
        # Each worker runs a sequential test on its own verdicts, and counts the times it rings.
        expr: sum by (model) (increase(flowguard_alarms_total[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Far more queries to {{ $labels.model }} are flagged than calibration allows.
          description: Someone is probing the model, or honest traffic has changed. See `flowguard log --by minute`.

      - alert: FlowGuardDrift
        # The margin of 50 keeps chance from firing it on a quiet server.
        expr: >
          sum by (model) (increase(flowguard_queries_total{verdict="flagged"}[6h]))
          > 1.8 * sum by (model) (increase(flowguard_expected_flags_total[6h])) + 50
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The flagged share of {{ $labels.model }} stays above its calibrated rate.
          description: A slow thief, or drift. If the traffic is honest, run `flowguard calibrate`.

      - alert: FlowGuardFault
        expr: >
          sum by (model, cause)
          (increase(flowguard_errors_total{cause=~"guard_unavailable|log_unwritable"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} reports {{ $labels.cause }}."
          description: See logs/server.log in the workdir.
