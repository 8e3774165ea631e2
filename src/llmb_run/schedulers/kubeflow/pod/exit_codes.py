"""The exit codes by which a pod tells Kubernetes and the launcher how it ended."""

FAILED = 1
# It was deleted or evicted while it waited, so another pod can take its place.
REPLACEABLE = 75
TIMED_OUT = 124
# The job cannot start. Shells and container runtimes use 126 to 128 for this.
CANNOT_START = 125
NEVER_STARTED = (CANNOT_START, 126, 127, 128)
