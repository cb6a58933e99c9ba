# Prometheus alert rules for origin_limit. docs/monitoring.md says what to do about each.
groups:
  - name: origin_limit
    rules:
      # Summed over all nodes, because the edge and the origin may run on different ones.
      # Without an origin zone there is no origin series, which counts as no refusals.
      - alert: OriginLimitEdgeRefusesTooMuch
        expr: |
          sum(rate(origin_limiter_rejected_total{tier="edge"}[10m])) > 0.1
          and
          sum(rate(origin_limiter_rejected_total{tier="edge"}[10m]))
            > 0.1 * (sum(rate(origin_limiter_rejected_total{tier="origin"}[10m])) or vector(0))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The edge refuses over a tenth as much as the origin. It is too tight, or under a flood.

      - alert: OriginLimitFetchesQueue
        expr: |
          sum by (job, zone) (rate(origin_limiter_delayed_total{tier="upstream"}[1m]))
            > 0.05 * sum by (job, zone) (
              rate(origin_limiter_delayed_total{tier="upstream"}[1m])
              + rate(origin_limiter_allowed_total{tier="upstream"}[1m])
            )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of the fetches under zone {{ $labels.zone }} wait for their turn.

      - alert: OriginLimitGateRefuses
        expr: |
          sum by (job, zone) (rate(origin_limiter_rejected_total{tier="upstream"}[1m]))
            > 0.01 * sum by (job, zone) (
              rate(origin_limiter_rejected_total{tier="upstream"}[1m])
              + rate(origin_limiter_stale_total{tier="upstream"}[1m])
              + rate(origin_limiter_delayed_total{tier="upstream"}[1m])
              + rate(origin_limiter_allowed_total{tier="upstream"}[1m])
            )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The gate refuses over 1% of the fetches under zone {{ $labels.zone }}.

      # The last line excludes a zone younger than 30 days, and needs a retention longer than that.
      - alert: OriginLimitNeverEngages
        expr: |
          sum by (job, zone) (
            increase(origin_limiter_rejected_total[30d])
            + increase(origin_limiter_delayed_total[30d])
            + increase(origin_limiter_stale_total[30d])
            + increase(origin_limiter_dry_run_rejected_total[30d])
          ) == 0
          and on (job, zone) origin_limiter_limit
          and on (job, zone) last_over_time(origin_limiter_limit[1d] offset 30d)
        labels:
          severity: info
        annotations:
          summary: Zone {{ $labels.zone }} has held nothing back in 30 days.

      - alert: OriginLimitOnFallback
        expr: |
          min by (job, instance) (origin_limiter_redis_up) == 0
          or
          sum by (job, instance) (rate(origin_limiter_fallback_total[1m])) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} decides without Redis."

      - alert: OriginLimitRedisIsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, redis, le) (rate(origin_limiter_redis_latency_seconds_bucket[5m]))
          ) > 0.045
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The p99 of Redis {{ $labels.redis }} is over 45 ms from {{ $labels.instance }}.

      - alert: OriginLimitEvictsLiveKeys
        expr: increase(origin_limiter_live_evictions_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Zone {{ $labels.zone }} on {{ $labels.instance }} is full, and forgets usage that still counts.

      - alert: OriginLimitBillingZoneFilling
        expr: origin_limiter_retained_keys / origin_limiter_capacity >= 0.8
        labels:
          severity: warning
        annotations:
          summary: Billing zone {{ $labels.zone }} on {{ $labels.instance }} is at least 80% full.

      - alert: OriginLimitBillingZoneLosesRows
        expr: increase(origin_limiter_lost_rows_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Billing zone {{ $labels.zone }} on {{ $labels.instance }} is full, and has lost a customer's usage.

      - alert: OriginLimitInvalidValues
        expr: sum by (job, zone) (increase(origin_limiter_invalid_values_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Zone {{ $labels.zone }} gets plans or costs that it cannot use.

      - alert: OriginLimitRedisShardFails
        expr: rate(origin_limiter_redis_shard_failures_total[2m]) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: A shard of Redis {{ $labels.redis }} fails for {{ $labels.instance }}.

      - alert: OriginLimitRedisIsFull
        expr: increase(origin_limiter_redis_full_total[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Redis {{ $labels.redis }} is full, and turns down writes from {{ $labels.instance }}.

      - alert: OriginLimitRedisLosesKeys
        expr: increase(origin_limiter_redis_lost_keys_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Redis {{ $labels.redis }} keeps losing keys of {{ $labels.instance }}.

      - alert: OriginLimitBansManyKeys
        expr: sum by (job, zone) (increase(origin_limiter_automatic_bans_total[10m])) > 100
        labels:
          severity: warning
        annotations:
          summary: Zone {{ $labels.zone }} has banned over 100 keys in 10 minutes.
