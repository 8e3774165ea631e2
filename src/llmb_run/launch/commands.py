"""Running a scheduler's command-line clients."""

import logging
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

NOT_FOUND, TIMED_OUT = 127, 124
# Inherited from an allocation, these would bind the new job to the old one's cores and nodes.
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
# A user's own defaults for these clients would filter or reformat their answers.
_QUERY_PREFIXES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandResult:
    code: int
    out: str
    error: str

    @property
    def ok(self) -> bool:
        return self.code == 0


def run(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout_s: float | None = 120,
) -> CommandResult:
    log.debug("Running %s", shlex.join(command)[:2000])
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            # Ctrl-C must not cut a submission off between the scheduler's taking it and our record.
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        return CommandResult(NOT_FOUND, "", f"{command[0]} is not on the PATH.")
    except subprocess.TimeoutExpired:
        return CommandResult(TIMED_OUT, "", f"{command[0]} timed out after {timeout_s:g} s.")
    return CommandResult(done.returncode, done.stdout, done.stderr.strip())


def outside_any_job() -> dict[str, str]:
    """The caller's environment, as it would be on a login node."""
    dropped = _GPU_VISIBILITY if "SLURM_JOB_ID" in os.environ else ()
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CLIENT_SETTINGS or not (name.startswith(_JOB_PREFIXES) or name in dropped)
    }


def ask_slurm(*command: str) -> CommandResult:
    env = {k: v for k, v in outside_any_job().items() if not k.startswith(_QUERY_PREFIXES)}
    return run(command, env | {"SLURM_TIME_FORMAT": "%s"})
