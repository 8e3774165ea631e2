"""Loading the schedulers that `config.cluster.schedulers` registers, each only when it is used."""

from collections.abc import Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.schedulers import SCHEDULERS, import_class
from llmb_run.contract.errors import UserError, Warn
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import Scheduler
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.topology.hostlist import compress


def scheduler_choices() -> str:
    """Return the names for a help text, as in "a, b or c"."""
    *others, last = SCHEDULERS
    return f"{', '.join(others)} or {last}"


def scheduler_class(name: str) -> type[Scheduler]:
    """Import and return the scheduler of this name."""
    if name not in SCHEDULERS:
        raise UserError(f"The scheduler must be one of {', '.join(SCHEDULERS)}, not '{name}'.")
    found: type[Scheduler] = import_class(name, "scheduler")
    return found


def configured_scheduler(cluster: Cluster, warn: Warn) -> Scheduler:
    """Return the scheduler that new jobs go to."""
    return scheduler_class(cluster.config.scheduler)(cluster, warn)


def scheduler_of(run: Run, cluster: Cluster, warn: Warn) -> Scheduler:
    """Return the scheduler that the run was submitted to, even if the config has changed."""
    name = run.record.scheduler
    if name not in SCHEDULERS:
        raise UserError(
            f"{run.dir / RECORD_FILE} names the scheduler '{name}', and this llmb-run has only "
            f"{', '.join(SCHEDULERS)}. Upgrade llmb-run, or correct the file."
        )
    return scheduler_class(name)(cluster, warn)


def exclusion_flag(scheduler: str | None, nodes: Sequence[str]) -> str | None:
    """Return the flag of `submit` that keeps a job off these nodes, if the scheduler has one."""
    traits = SCHEDULERS.get(scheduler or "")
    return f"--exclude {quote(compress(nodes))}" if traits and traits.takes_placement else None
