# For `promtool test rules`. Time starts at 0, when the nightly job wrote its file.
rule_files: [../../examples/monitoring/alerts.yml]
evaluation_interval: 5m
tests:
  - name: a healthy night, after which the job never runs again
    interval: 5m
    input_series:
      - {series: llmb_export_timestamp_seconds, values: 0x400}
      - {series: llmb_unreadable_records, values: 0x400}
      - {series: 'llmb_last_run_timestamp_seconds{workload="a",model_size="8b",scale="8"}', values: 0x400}
      - {series: 'llmb_verdict{workload="a",model_size="8b",scale="8",verdict="pass"}', values: 1x400}
      - {series: 'llmb_verdict{workload="a",model_size="8b",scale="8",verdict="fail"}', values: 0x400}
      - {series: 'llmb_baseline_ratio{workload="a",model_size="8b",scale="8"}', values: 0.99x400}
      - {series: 'llmb_runs{workload="a",model_size="8b",scale="8",state="valid"}', values: 3x400}
      - {series: 'llmb_runs{workload="a",model_size="8b",scale="8",state="failed"}', values: 0x400}
      - {series: 'llmb_accept_node_verdict{node="n1",verdict="fail"}', values: 0x400}
      - {series: 'llmb_accept_verdict{partition="gpu",verdict="pass"}', values: 1x400}
      - {series: 'llmb_accept_verdict{partition="gpu",verdict="fail"}', values: 0x400}
      # Work that the baseline has dropped.
      - {series: 'llmb_last_run_timestamp_seconds{workload="old"}', values: -999999x400}
      - {series: 'llmb_runs{workload="old",state="failed"}', values: 1x400}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25h, exp_samples: []}
    alert_rule_test:
      - alertname: LlmbNightMissed
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: critical, workload: a, model_size: 8b, scale: 8}
            exp_annotations: {summary: a_8b at scale 8 last ran 1d 3h 0m 0s ago.}
      - alertname: LlmbExportStale
        eval_time: 31h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The results were last exported 1d 7h 0m 0s ago.}

  - name: a bad night
    input_series:
      - {series: llmb_export_timestamp_seconds, values: 0}
      - {series: 'llmb_export_timestamp_seconds{tag="unjudged"}', values: 0}
      - {series: llmb_unreadable_records, values: 2}
      - {series: 'llmb_verdict{workload="slow",verdict="fail"}', values: 1}
      - {series: 'llmb_baseline_ratio{workload="slow"}', values: 0.8}
      - {series: 'llmb_verdict{workload="noisy",verdict="fail"}', values: 0}
      - {series: 'llmb_verdict{workload="noisy",verdict="inconclusive"}', values: 1}
      - {series: 'llmb_baseline_ratio{workload="noisy"}', values: 0.94}
      - {series: 'llmb_verdict{workload="crashed",verdict="fail"}', values: 1}
      - {series: 'llmb_runs{workload="crashed",state="failed"}', values: 3}
      - {series: 'llmb_open_fault_timestamp_seconds{node="n2",check="device_speed",part="device"}', values: 0}
      - {series: 'llmb_accept_node_verdict{node="n3",verdict="fail"}', values: 1}
      - {series: 'llmb_accept_switch_verdict{switch="s1",verdict="fail"}', values: 1}
      - {series: 'llmb_accept_verdict{partition="gpu",verdict="fail"}', values: 1}
    promql_expr_test:
      - expr: count by (alertname, workload, node, switch, tag) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="LlmbSlowerThanBaseline",workload="slow"}', value: 1}
          - {labels: '{alertname="LlmbGateNotPassed",workload="slow"}', value: 1}
          - {labels: '{alertname="LlmbGateNotPassed",workload="noisy"}', value: 1}
          - {labels: '{alertname="LlmbGateNotPassed",workload="crashed"}', value: 1}
          - {labels: '{alertname="LlmbRunWithoutResult",workload="crashed"}', value: 1}
          - {labels: '{alertname="LlmbOpenFault",node="n2"}', value: 1}
          - {labels: '{alertname="LlmbAcceptanceFailed",node="n3"}', value: 1}
          - {labels: '{alertname="LlmbAcceptanceFailed",switch="s1"}', value: 1}
          - {labels: '{alertname="LlmbPartitionNotAccepted"}', value: 1}
          - {labels: '{alertname="LlmbNoVerdicts",tag="unjudged"}', value: 1}
          - {labels: '{alertname="LlmbUnreadableRecords"}', value: 1}
    alert_rule_test:
      - alertname: LlmbOpenFault
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, node: n2, check: device_speed, part: device}
            exp_annotations:
              summary: device_speed found a fault (device) on n2, and no job has cleared it.

  - name: nothing is scraped
    alert_rule_test:
      - {alertname: LlmbExportMissing, eval_time: 10m, exp_alerts: []}
      - alertname: LlmbExportMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No results reach Prometheus. Check node-exporter and its textfile folder.
