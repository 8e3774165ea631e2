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
      - {series: 'llmb_accept_fault_timestamp_seconds{node="n3",part="link"}', values: 0}
      - {series: 'llmb_accept_fault_timestamp_seconds{switch="s1",part="switch"}', values: 0}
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

  - name: a failed acceptance names each kind of part
    input_series:
      - {series: 'llmb_accept_fault_timestamp_seconds{part="link",node="n4",kind="slow",check="a"}', values: 0}
      - {series: 'llmb_accept_fault_timestamp_seconds{part="link",node="n2",peer="n5",kind="unreachable",check="b"}', values: 0}
      - {series: 'llmb_accept_fault_timestamp_seconds{part="device",node="n1",unit="cuda:3",kind="slow",check="c"}', values: 0}
      - {series: 'llmb_accept_fault_timestamp_seconds{part="switch",switch="s2",kind="slow",check="d"}', values: 0}
      - {series: 'llmb_accept_fault_timestamp_seconds{part="storage",unit="/data",kind="slow",check="e"}', values: 0}
    alert_rule_test:
      - alertname: LlmbAcceptanceFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, part: link, node: n4, kind: slow, check: a}
            exp_annotations:
              summary: link n4 failed acceptance (slow, a).
              description: &retest After the repair, run `llmb-run accept --retest`.
          - exp_labels: {severity: critical, part: link, node: n2, peer: n5, kind: unreachable, check: b}
            exp_annotations: {summary: "link n2 to n5 failed acceptance (unreachable, b).", description: *retest}
          - exp_labels: {severity: critical, part: device, node: n1, unit: "cuda:3", kind: slow, check: c}
            exp_annotations: {summary: "device n1 cuda:3 failed acceptance (slow, c).", description: *retest}
          - exp_labels: {severity: critical, part: switch, switch: s2, kind: slow, check: d}
            exp_annotations: {summary: "switch s2 failed acceptance (slow, d).", description: *retest}
          - exp_labels: {severity: critical, part: storage, unit: /data, kind: slow, check: e}
            exp_annotations: {summary: "storage (all nodes) /data failed acceptance (slow, e).", description: *retest}

  - name: nothing is scraped
    alert_rule_test:
      - {alertname: LlmbExportMissing, eval_time: 10m, exp_alerts: []}
      - alertname: LlmbExportMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No results reach Prometheus. Check node-exporter and its textfile folder.
