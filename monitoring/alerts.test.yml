# promtool test rules monitoring/alerts.test.yml
# Each alert has a series that must fire it, labelled `bad`, beside one that must not.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="shunter", instance="bad"}', values: 0x20 }
      - { series: 'up{job="shunter", instance="restarted"}', values: 1x19 0 }
      - { series: 'up{job="other", instance="other"}', values: 0x20 }

      - { series: 'shunter_pool_ready{pool="bad"}', values: 0x20 }
      - { series: 'shunter_pool_ready{pool="good"}', values: 1x20 }

      - { series: 'shunter_requests_total{pool="bad", code="200"}', values: 0+90x20 }
      - { series: 'shunter_requests_total{pool="bad", code="503"}', values: 0+10x20 }
      - { series: 'shunter_requests_total{pool="good", code="200"}', values: 0+50x20 }
      - { series: 'shunter_requests_total{pool="good", code="400"}', values: 0+49x20 }
      - { series: 'shunter_requests_total{pool="good", code="502"}', values: 0+1x20 }

      - { series: 'shunter_target_up{pool="p", worker="bad", rank="0"}', values: 0x20 }
      - { series: 'shunter_target_up{pool="p", worker="bad", rank="1"}', values: 0x20 }
      - { series: 'shunter_target_draining{pool="p", worker="bad", rank="0"}', values: 0x20 }
      - { series: 'shunter_target_up{pool="p", worker="drained", rank="0"}', values: 0x20 }
      - { series: 'shunter_target_draining{pool="p", worker="drained", rank="0"}', values: 1x20 }
      - { series: 'shunter_target_up{pool="p", worker="good", rank="0"}', values: 1x20 }

      - { series: 'shunter_target_ejections_total{pool="p", worker="bad"}', values: 0+1x20 }
      - { series: 'shunter_target_ejections_total{pool="p", worker="good"}', values: 0x10 1x9 }

      - { series: 'shunter_config_ok{instance="bad"}', values: 0x20 }
      - { series: 'shunter_config_ok{instance="being-edited"}', values: 1x18 0 0 }

      - { series: 'shunter_discovery_errors{pool="bad"}', values: 1x20 }
      - { series: 'shunter_discovery_errors{pool="blip"}', values: 0x19 1 }

      - { series: 'shunter_pool_gateways{instance="bad", pool="p"}', values: 0x20 }
      - { series: 'shunter_pool_gateways{instance="single", pool="p"}', values: 1x20 }

      - { series: 'shunter_script_errors_total{pool="bad"}', values: 0x18 1 1 }
      - { series: 'shunter_script_errors_total{pool="mended"}', values: 0 7x19 }

      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="bad", le="10"}', values: 0+90x20 }
      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="bad", le="20"}', values: 0+100x20 }
      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="bad", le="+Inf"}', values: 0+100x20 }
      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="good", le="10"}', values: 0+99x20 }
      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="good", le="20"}', values: 0+100x20 }
      - { series: 'shunter_time_to_first_token_seconds_bucket{pool="good", le="+Inf"}', values: 0+100x20 }

      - { series: 'shunter_queued_requests{pool="bad"}', values: 1+5x20 }
      - { series: 'shunter_queued_requests{pool="bursty"}', values: 90x11 0 90x7 }

      - { series: 'shunter_waiting_for_room_requests{pool="bad"}', values: 4x14 0 4x5 }
      - { series: 'shunter_waiting_for_room_requests{pool="bursty"}', values: 0x16 30 30 0 0 }

      - { series: 'shunter_fallbacks_total{pool="bad", cause="no_worker"}', values: 0+5x20 }
      - { series: 'shunter_fallbacks_total{pool="blip", cause="no_worker"}', values: 0x16 9x3 }

      - { series: 'shunter_tenant_limit{tenant="bad", limit="tokens_per_day"}', values: 100x20 }
      - { series: 'shunter_tenant_limit_used{tenant="bad", limit="tokens_per_day"}', values: 95x20 }
      - { series: 'shunter_tenant_limit{tenant="good", limit="tokens_per_day"}', values: 100x20 }
      - { series: 'shunter_tenant_limit_used{tenant="good", limit="tokens_per_day"}', values: 50x20 }
      - { series: 'shunter_tenant_limit{tenant="good", limit="tokens_per_minute"}', values: 10x20 }
      - { series: 'shunter_tenant_limit_used{tenant="good", limit="tokens_per_minute"}', values: 10x20 }

      - { series: 'shunter_missing_transfers_total{pool="bad"}', values: 0+1x20 }
      - { series: 'shunter_missing_transfers_total{pool="good"}', values: 0x17 1x2 }

    promql_expr_test:
      - expr: count without (alertstate, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { value: 1, labels: '{alertname="ShunterDown", severity="critical", instance="bad"}' }
          - { value: 1, labels: '{alertname="ShunterPoolNotReady", severity="critical", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterRequestsFailing", severity="critical", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterWorkerDown", severity="warning", pool="p", worker="bad"}' }
          - { value: 1, labels: '{alertname="ShunterWorkerFlapping", severity="warning", pool="p", worker="bad"}' }
          - { value: 1, labels: '{alertname="ShunterReloadRefused", severity="warning", instance="bad"}' }
          - { value: 1, labels: '{alertname="ShunterDiscoveryFailing", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterReplicasApart", severity="warning", instance="bad"}' }
          - { value: 1, labels: '{alertname="ShunterScriptFailing", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterSlowFirstToken", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterQueueNotEmptying", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterCachesFull", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterFallingBack", severity="warning", pool="bad"}' }
          - { value: 1, labels: '{alertname="ShunterTenantNearDailyLimit", severity="warning", tenant="bad"}' }
          - { value: 1, labels: '{alertname="ShunterTransfersMissing", severity="warning", pool="bad"}' }

    alert_rule_test:
      - alertname: ShunterRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, pool: bad }
            exp_annotations: { summary: 10% of the requests to pool bad fail. }
