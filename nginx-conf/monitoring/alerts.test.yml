# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: the edge's refusals grow from a twentieth of the origin's to a fifth
    interval: 1m
    input_series:
      - {series: 'origin_limiter_rejected_total{instance="a",tier="edge"}', values: 0+50x30 1700+200x30}
      - {series: 'origin_limiter_rejected_total{instance="b",tier="origin"}', values: 0+1000x61}
    alert_rule_test:
      - {alertname: OriginLimitEdgeRefusesTooMuch, eval_time: 30m}
      - alertname: OriginLimitEdgeRefusesTooMuch
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The edge refuses over a tenth as much as the origin. It is too tight, or under a flood.

  - name: a trickle of edge refusals is no alert, however quiet the origin
    interval: 1m
    input_series:
      - {series: 'origin_limiter_rejected_total{tier="edge"}', values: 0+2x30}
      - {series: 'origin_limiter_rejected_total{tier="origin"}', values: 0x30}
    alert_rule_test:
      - {alertname: OriginLimitEdgeRefusesTooMuch, eval_time: 30m}

  - name: the edge refuses, and no node has an origin zone
    interval: 1m
    input_series:
      - {series: 'origin_limiter_rejected_total{tier="edge"}', values: 0+50x30}
    alert_rule_test:
      - alertname: OriginLimitEdgeRefusesTooMuch
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The edge refuses over a tenth as much as the origin. It is too tight, or under a flood.

  - name: a gate with no queue refuses every fetch, and another refuses one in 200
    interval: 15s
    input_series:
      - {series: 'origin_limiter_rejected_total{zone="spent",tier="upstream"}', values: 0+50x20}
      - {series: 'origin_limiter_stale_total{zone="spent",tier="upstream"}', values: 0x20}
      - {series: 'origin_limiter_delayed_total{zone="spent",tier="upstream"}', values: 0x20}
      - {series: 'origin_limiter_allowed_total{zone="spent",tier="upstream"}', values: 0x20}
      - {series: 'origin_limiter_rejected_total{zone="calm",tier="upstream"}', values: 0+1x20}
      - {series: 'origin_limiter_stale_total{zone="calm",tier="upstream"}', values: 0+150x20}
      - {series: 'origin_limiter_delayed_total{zone="calm",tier="upstream"}', values: 0x20}
      - {series: 'origin_limiter_allowed_total{zone="calm",tier="upstream"}', values: 0+49x20}
    alert_rule_test:
      - {alertname: OriginLimitGateRefuses, eval_time: 2m}
      - alertname: OriginLimitGateRefuses
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, zone: spent}
            exp_annotations: {summary: The gate refuses over 1% of the fetches under zone spent.}

  - name: 6% of fetches wait, but only 4% under another zone
    interval: 15s
    input_series:
      - {series: 'origin_limiter_allowed_total{zone="busy",tier="upstream"}', values: 0+94x20}
      - {series: 'origin_limiter_delayed_total{zone="busy",tier="upstream"}', values: 0+6x20}
      - {series: 'origin_limiter_allowed_total{zone="calm",tier="upstream"}', values: 0+96x20}
      - {series: 'origin_limiter_delayed_total{zone="calm",tier="upstream"}', values: 0+4x20}
    alert_rule_test:
      - {alertname: OriginLimitFetchesQueue, eval_time: 2m}
      - alertname: OriginLimitFetchesQueue
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, zone: busy}
            exp_annotations: {summary: Over 5% of the fetches under zone busy wait for their turn.}

  - name: one node has lost Redis, one falls back now and then, and one did so once
    interval: 15s
    input_series:
      - {series: 'origin_limiter_redis_up{instance="down"}', values: 0x20}
      - {series: 'origin_limiter_redis_up{instance="shaky"}', values: 1x20}
      - {series: 'origin_limiter_redis_up{instance="well"}', values: 1x20}
      - {series: 'origin_limiter_fallback_total{instance="shaky"}', values: 0+1x20}
      - {series: 'origin_limiter_fallback_total{instance="well"}', values: 0x10 5x9}
    alert_rule_test:
      - alertname: OriginLimitOnFallback
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: down}
            exp_annotations: {summary: down decides without Redis.}
          - exp_labels: {severity: critical, instance: shaky}
            exp_annotations: {summary: shaky decides without Redis.}

  - name: 2% of one node's calls take over 45 ms, and 0.5% of another's
    interval: 1m
    input_series:
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="a",redis="main",le="0.045"}', values: 0+980x10}
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="a",redis="main",le="0.1"}', values: 0+1000x10}
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="a",redis="main",le="+Inf"}', values: 0+1000x10}
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="b",redis="main",le="0.045"}', values: 0+995x10}
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="b",redis="main",le="0.1"}', values: 0+1000x10}
      - {series: 'origin_limiter_redis_latency_seconds_bucket{instance="b",redis="main",le="+Inf"}', values: 0+1000x10}
    alert_rule_test:
      - alertname: OriginLimitRedisIsSlow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, redis: main}
            exp_annotations: {summary: The p99 of Redis main is over 45 ms from a.}

  - name: one zone keeps evicting, and another evicted a single key
    interval: 1m
    input_series:
      - {series: 'origin_limiter_live_evictions_total{instance="a",zone="full"}', values: 0+3x15}
      - {series: 'origin_limiter_live_evictions_total{instance="a",zone="unlucky"}', values: 0x12 1x2}
    alert_rule_test:
      - alertname: OriginLimitEvictsLiveKeys
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: full}
            exp_annotations: {summary: "Zone full on a is full, and forgets usage that still counts."}

  - name: one billing zone is filling up and loses a row, and another has room
    interval: 1m
    input_series:
      - {series: 'origin_limiter_retained_keys{instance="a",zone="full"}', values: 800x15}
      - {series: 'origin_limiter_capacity{instance="a",zone="full"}', values: 1000x15}
      - {series: 'origin_limiter_lost_rows_total{instance="a",zone="full"}', values: 0x12 1x2}
      - {series: 'origin_limiter_retained_keys{instance="a",zone="large"}', values: 799x15}
      - {series: 'origin_limiter_capacity{instance="a",zone="large"}', values: 1000x15}
      - {series: 'origin_limiter_lost_rows_total{instance="a",zone="large"}', values: 0x15}
    alert_rule_test:
      - alertname: OriginLimitBillingZoneFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: full}
            exp_annotations: {summary: "Billing zone full on a is at least 80% full."}
      - alertname: OriginLimitBillingZoneLosesRows
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, zone: full}
            exp_annotations: {summary: "Billing zone full on a is full, and has lost a customer's usage."}

  - name: one zone keeps getting unusable plans, and another got one
    interval: 1m
    input_series:
      - {series: 'origin_limiter_invalid_values_total{zone="plans"}', values: 0+2x15}
      - {series: 'origin_limiter_invalid_values_total{zone="once"}', values: 0x12 1x2}
    alert_rule_test:
      - alertname: OriginLimitInvalidValues
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, zone: plans}
            exp_annotations: {summary: "Zone plans gets plans or costs that it cannot use."}

  - name: one node has a shard that keeps failing, and another saw a failover
    interval: 1m
    input_series:
      - {series: 'origin_limiter_redis_shard_failures_total{instance="a",redis="main"}', values: 0+30x6}
      - {series: 'origin_limiter_redis_shard_failures_total{instance="b",redis="main"}', values: 0x4 30x1}
    alert_rule_test:
      - alertname: OriginLimitRedisShardFails
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, redis: main}
            exp_annotations: {summary: "A shard of Redis main fails for a."}

  - name: one Redis is full now, and another was full long ago
    interval: 1m
    input_series:
      - {series: 'origin_limiter_redis_full_total{instance="a",redis="main"}', values: 0x8 4x1}
      - {series: 'origin_limiter_redis_full_total{instance="a",redis="other"}', values: 9x10}
    alert_rule_test:
      - alertname: OriginLimitRedisIsFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, redis: main}
            exp_annotations: {summary: "Redis main is full, and turns down writes from a."}

  - name: one Redis keeps evicting keys, and another restarted once
    interval: 1m
    input_series:
      - {series: 'origin_limiter_redis_lost_keys_total{instance="a",redis="main"}', values: 0+7x15}
      - {series: 'origin_limiter_redis_lost_keys_total{instance="a",redis="other"}', values: 0x10 900x4}
    alert_rule_test:
      - alertname: OriginLimitRedisLosesKeys
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, redis: main}
            exp_annotations: {summary: "Redis main keeps losing keys of a."}

  - name: two nodes together ban 120 keys of one zone, and 30 of another
    interval: 1m
    input_series:
      - {series: 'origin_limiter_automatic_bans_total{instance="a",zone="logins"}', values: 0+6x10}
      - {series: 'origin_limiter_automatic_bans_total{instance="b",zone="logins"}', values: 0+6x10}
      - {series: 'origin_limiter_automatic_bans_total{instance="a",zone="api"}', values: 0+3x10}
    alert_rule_test:
      - alertname: OriginLimitBansManyKeys
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, zone: logins}
            exp_annotations: {summary: "Zone logins has banned over 100 keys in 10 minutes."}
