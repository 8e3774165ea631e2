"""Keeping secrets out of what a recipe's set-up prints, and out of its jobs' logs."""

import fcntl
import os
import subprocess
import sys
import termios
import tty
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from llmb_run.contract.secrets import log_filter
from llmb_run.contract.secrets.masking import secret_values
from llmb_run.recipes.setup.step import RecipeContext
from llmb_run.runs.secrets.run_secrets import overwrite_logs
from llmb_run.runs.secrets.scrubbing import Scrubber

_STDERR = 2
# How long to wait for the filter. A daemon such as ssh's shared connection keeps its input open.
_DRAIN_S = 2


@contextmanager
def masking(context: RecipeContext) -> Iterator[None]:
    """Mask the standard error of this process and its children, and then the new Slurm logs."""
    env, names, log_folder = context.env, context.cluster.config.secrets, context.workload_dir
    earlier = set(log_folder.glob("slurm-*.out"))
    try:
        with _filtered_stderr(env, names):
            yield
    finally:
        logs = set(log_folder.glob("slurm-*.out")) - earlier
        overwrite_logs(logs, Scrubber(names, secret_values(env, names)), context.warn)


@contextmanager
def _filtered_stderr(env: Mapping[str, str], names: Collection[str]) -> Iterator[None]:
    source, sink = _terminal() if os.isatty(_STDERR) else os.pipe()
    original = os.dup(_STDERR)
    process = subprocess.Popen(
        [sys.executable, "-m", log_filter.__name__, *names],
        env=env,
        stdin=source,
        stdout=original,
        start_new_session=True,
    )
    os.close(source)
    sys.stderr.flush()
    os.dup2(sink, _STDERR)
    os.close(sink)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, _STDERR)
        os.close(original)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DRAIN_S)


def _terminal() -> tuple[int, int]:
    """Return both ends of a pseudo-terminal of the user's size, so that progress bars work."""
    source, sink = os.openpty()
    tty.setraw(sink)
    fcntl.ioctl(sink, termios.TIOCSWINSZ, fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8)))
    return source, sink
