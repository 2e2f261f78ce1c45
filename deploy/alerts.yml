groups:
  - name: manyslot
    rules:
      - alert: ManyslotDown
        expr: up{job="manyslot"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is stopped, stuck or still loading, or refuses the scraper's key."

      # TGI's routes answer 424 where the others answer 500.
      - alert: ManyslotFailsRequests
        expr: |
          sum by (instance) (rate(manyslot:replies_total{route!~"/(v1/)?health|/metrics|/status", status=~"424|500|503"}[5m]))
            / sum by (instance) (rate(manyslot:replies_total{route!~"/(v1/)?health|/metrics|/status"}[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests. Its log has the reasons."

      # Batch jobs wait by design, so keys whose names begin with "batch" are left out.
      - alert: ManyslotKeyWaits
        expr: histogram_quantile(0.9, rate(manyslot:key_queue_seconds_bucket{key!~"batch.*"}[5m])) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A tenth of the requests of {{ $labels.key }} wait over 10 s for a slot on {{ $labels.instance }}."

      - alert: ManyslotPoolTooSmall
        expr: rate(vllm:num_preemptions_total{job="manyslot"}[5m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests, which then compute their tokens again. Raise -c."

      - alert: ManyslotReloadFailed
        expr: manyslot:reload_failed == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} still uses its old keys, certificate or log file. Its log says why."
