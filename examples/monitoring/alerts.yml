# Prometheus alert rules for the file that nightly.sh writes. List this under `rule_files`.
groups:
  - name: llmb-run
    rules:
      - alert: LlmbSlowerThanBaseline
        expr: llmb_baseline_ratio < 0.95 and ignoring (verdict) llmb_verdict{verdict="fail"} == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.workload }}_{{ $labels.model_size }} at scale {{ $labels.scale }} ran at
            {{ $value | humanizePercentage }} of its baseline.

      - alert: LlmbGateNotPassed
        expr: llmb_verdict{verdict!="pass"} == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The verdict on {{ $labels.workload }}_{{ $labels.model_size }} at scale
            {{ $labels.scale }} is {{ $labels.verdict }}. `llmb-run compare` says why.

      # This rule and the next require a verdict, so that work that is no longer in the baseline
      # raises no alert.
      - alert: LlmbRunWithoutResult
        expr: llmb_runs{state!="valid"} > 0 and ignoring (state, verdict) llmb_verdict
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} run(s) of {{ $labels.workload }}_{{ $labels.model_size }} at scale
            {{ $labels.scale }}: {{ $labels.state }}.

      - alert: LlmbNightMissed
        expr: >-
          time() - llmb_last_run_timestamp_seconds > 26 * 3600 and ignoring (verdict) llmb_verdict
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.workload }}_{{ $labels.model_size }} at scale {{ $labels.scale }} last ran
            {{ $value | humanizeDuration }} ago.

      - alert: LlmbOpenFault
        expr: llmb_open_fault_timestamp_seconds
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.check }} found a fault ({{ $labels.part }}) on
            {{ or $labels.node $labels.switch "the cluster" }}, and no job has cleared it.

      # It names the part that `accept` or the night's `triage` has found faulty.
      - alert: LlmbAcceptanceFailed
        expr: llmb_accept_fault_timestamp_seconds
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.part }} {{ or $labels.node $labels.switch "(all nodes)" }}
            {{- with $labels.peer }} to {{ . }}{{ end }}{{ with $labels.unit }} {{ . }}{{ end }}
            failed acceptance ({{ $labels.kind }}, {{ $labels.check }}).
          description: After the repair, run `llmb-run accept --retest`.

      # A partition can also be inconclusive, with no part to blame.
      - alert: LlmbPartitionNotAccepted
        expr: llmb_accept_verdict{verdict!="pass"} == 1
        labels: {severity: warning}
        annotations:
          summary: The verdict of the latest acceptance of {{ $labels.partition }} is {{ $labels.verdict }}.

      # The remaining rules check the export itself, so that no alerts really means no problems.
      - alert: LlmbExportStale
        expr: time() - llmb_export_timestamp_seconds > 30 * 3600
        labels: {severity: critical}
        annotations:
          summary: The results were last exported {{ $value | humanizeDuration }} ago.

      - alert: LlmbExportMissing
        expr: absent(llmb_export_timestamp_seconds)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No results reach Prometheus. Check node-exporter and its textfile folder.

      - alert: LlmbNoVerdicts
        expr: llmb_export_timestamp_seconds unless on (instance, install, tag) llmb_verdict
        labels: {severity: critical}
        annotations:
          summary: The results were exported with no baseline, so nothing has been judged.

      - alert: LlmbUnreadableRecords
        expr: llmb_unreadable_records > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} record(s) cannot be read. `llmb-run report` names them."
