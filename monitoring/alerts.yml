# The thresholds for latency suit interactive chat. Change them, and their cases in alerts.test.yml, to suit your traffic.
groups:
  - name: shunter
    rules:
      - alert: ShunterDown
        expr: up{job="shunter"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: ShunterPoolNotReady
        expr: shunter_pool_ready == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} has no worker, or no whole pair, to serve with."

      - alert: ShunterRequestsFailing
        expr: |
          sum by (pool) (rate(shunter_requests_total{code=~"5.."}[5m]))
            / sum by (pool) (rate(shunter_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to pool {{ $labels.pool }} fail."

      - alert: ShunterWorkerDown
        expr: count by (pool, worker) (shunter_target_up == 0 unless shunter_target_draining == 1)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} is down, and is not set to drain."

      - alert: ShunterWorkerFlapping
        expr: max by (pool, worker) (increase(shunter_target_ejections_total[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} keeps being set aside for failing requests."

      - alert: ShunterReloadRefused
        expr: shunter_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The files on {{ $labels.instance }} are not in force, and a restart would fail. See shunter status."

      - alert: ShunterDiscoveryFailing
        expr: shunter_discovery_errors > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} may be missing workers. See shunter status for the cause."

      - alert: ShunterReplicasApart
        expr: min by (instance) (shunter_pool_gateways) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store that it shares with its replicas."

      - alert: ShunterScriptFailing
        expr: sum by (pool) (increase(shunter_script_errors_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The policy of pool {{ $labels.pool }} fails. See shunter status for the line."

      - alert: ShunterSlowFirstToken
        expr: histogram_quantile(0.95, sum by (pool, le) (rate(shunter_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One stream in 20 of pool {{ $labels.pool }} waits over 10 s for its first token."

      - alert: ShunterQueueNotEmptying
        expr: min_over_time(shunter_queued_requests[10m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The queue of pool {{ $labels.pool }} does not empty. It needs more workers."

      - alert: ShunterCachesFull
        expr: avg_over_time(shunter_waiting_for_room_requests[5m]) >= 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Sessions wait for room in the caches of pool {{ $labels.pool }}. It needs more workers."

      - alert: ShunterFallingBack
        expr: sum by (pool) (rate(shunter_fallbacks_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests keep leaving pool {{ $labels.pool }} for a fallback. See shunter status for the cause."

      - alert: ShunterTenantNearDailyLimit
        expr: max by (tenant) (shunter_tenant_limit_used{limit="tokens_per_day"} / shunter_tenant_limit) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Tenant {{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its tokens for the day."

      - alert: ShunterTransfersMissing
        expr: sum by (pool) (increase(shunter_missing_transfers_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Prefill in pool {{ $labels.pool }} hands over no cache, so decode does its work again."
