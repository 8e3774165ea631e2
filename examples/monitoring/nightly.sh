#!/bin/bash
# Runs a baseline's work again, judges it, and exports the outcome for Prometheus.
# It exits with 0 only if the jobs, the gate and the export have all succeeded.
set -u # not -e: a night that fails must be exported too

: "${LLMB_INSTALL:?must be set to the path of the install}"
baseline=${BASELINE:-$LLMB_INSTALL/baseline.json}
textfile=${TEXTFILE:-/var/lib/prometheus/node-exporter/llmb.prom}
junit=${JUNIT:-$LLMB_INSTALL/nightly.xml}
repeats=${REPEATS:-3}
longest_wait=${LONGEST_WAIT:-4h}
status=0

# Only runs since this script began count, so that yesterday's cannot pass for tonight's.
tonight() {
    llmb-run "$@" --tag nightly --max-age "$((SECONDS + 60))s"
}

# shellcheck disable=SC2317 # the trap calls it
export_results() {
    if ! tonight report --baseline "$baseline" -o "$textfile"; then
        # The baseline may be what is broken. An alert says that the verdicts are missing.
        tonight report -o "$textfile"
        exit 1
    fi
}
trap export_results EXIT

rm -f "$junit"
timeout --foreground "$longest_wait" \
    llmb-run submit --baseline "$baseline" -r "$repeats" --tag nightly --wait || status=$?
tonight compare --baseline "$baseline" --junit "$junit" || status=$?
exit "$status"
