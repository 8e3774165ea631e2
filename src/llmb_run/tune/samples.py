"""Reading the conditions of a trial from its run directory."""

import contextlib
import re

from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import snapshots_named_in
from llmb_run.schedulers.registry import scheduler_class
from llmb_run.tune.pairs import TrialSample

_VERSIONS_OF_THE_NODE = ("driver", "kernel")
# The scheduler sets these anew for each job.
_VARIABLES_OF_THE_JOB = re.compile(r"MASTER_ADDR|\w+_VISIBLE_DEVICES")


def sample_of(run: Run) -> TrialSample:
    """The rate and the conditions of a trial that gave a result."""
    result = run.result
    assert result and result.tokens_per_s
    software = {
        name: value
        for name, value in (result.versions | result.environment).items()
        if not _VARIABLES_OF_THE_JOB.fullmatch(name)
    }
    platform = {name: software.pop(name, "") for name in _VERSIONS_OF_THE_NODE}
    images = run.record.settings.get("container_info", {}).get("images") or []
    return TrialSample(
        job_id=str(run.record.job_id),
        rate=result.tokens_per_s,
        order=run.record.order,
        nodes=frozenset(result.nodes),
        platform=platform | {"device": result.device or ""},
        software=software | {"image": ",".join(images), "code": _code_of(run)},
    )


def _code_of(run: Run) -> str:
    """The name of its snapshot, which is a hash of llmb-run's job side and the workload."""
    script = run.dir / scheduler_class(run.record.scheduler).script_name
    with contextlib.suppress(FileNotFoundError):
        return ",".join(sorted(snapshots_named_in(script.read_text(errors="replace"))))
    return ""
