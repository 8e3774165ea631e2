#!/bin/bash
# Runs a baseline's work again, judges it, and exports the outcome for Prometheus. After a bad
# night, it also runs a quick acceptance of those nodes, to name the faulty part.
# It exits with 0 only if the jobs, the gate and the export have all succeeded.
set -u # not -e: a night that fails must be exported too

# Set these in the environment.
: "${LLMB_INSTALL:?must be set to the path of the install}"
baseline=${BASELINE:-$LLMB_INSTALL/baseline.json}
textfile=${TEXTFILE:-/var/lib/prometheus/node-exporter/llmb.prom}
junit=${JUNIT:-$LLMB_INSTALL/nightly.xml}
repeats=${REPEATS:-3}
longest_wait=${LONGEST_WAIT:-4h}      # jobs that take longer are exported as unfinished
triage=${TRIAGE:-yes}                 # `no` leaves out the acceptance
longest_triage=${LONGEST_TRIAGE:-50m} # keep both times within your scheduler's limit
read -ra triage_flags <<<"${TRIAGE_FLAGS-}" # such as: --queue-time 20m
status=0

# Two nights at once would judge each other's jobs. Some file systems have no locks.
if exec 9>>"$LLMB_INSTALL/.nightly-${textfile##*/}.lock"; then
    flock --nonblock --conflict-exit-code 75 9
    if (($? == 75)); then
        echo "An earlier night is still running, so this one is skipped." >&2
        exit 75
    fi
fi

# Only runs since this script began count, so that yesterday's cannot pass for tonight's.
tonight() {
    "$@" --tag nightly --max-age "$((SECONDS + 60))s"
}

export_results() {
    tonight llmb-run report --baseline "$baseline" -o "$textfile" && return 0
    # The baseline may be what is broken. An alert says that the verdicts are missing.
    tonight llmb-run report -o "$textfile"
    return 1
}
trap 'export_results || exit 1' EXIT

rm -f "$junit"
timeout --foreground "$longest_wait" \
    llmb-run submit --baseline "$baseline" -r "$repeats" --tag nightly --wait || status=$?
gate=0
tonight llmb-run compare --baseline "$baseline" --junit "$junit" || gate=$?
((gate == 0)) || status=$gate

# If the gate could not judge at all, its error is already in the log.
if [[ $triage != no ]] && ((status != 0 && (gate == 0 || gate == 3))); then
    export_results # the gate's alerts need not wait for the acceptance
    # Whatever this finds, the night has not passed.
    tonight timeout --foreground "$longest_triage" \
        llmb-run triage --baseline "$baseline" ${triage_flags[@]+"${triage_flags[@]}"}
    (($? != 124)) || echo "The acceptance did not end within $longest_triage." >&2
fi
exit "$status"
