"""The exit codes by which a pod tells Kubernetes and the launcher how it ended."""

FAILED = 1
# It was deleted or evicted while it waited, so another pod can take its place.
GAVE_WAY = 75
TIMED_OUT = 124
# The job cannot start. A shell and a container runtime say the same with 126 to 128.
CANNOT_START = 125
NEVER_STARTED = (CANNOT_START, 126, 127, 128)
