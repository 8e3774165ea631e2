"""A step of a set-up, and what all steps share: the install's layout, variables and processes."""

import os
import platform
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from pathlib import Path

from llmb_run.config.cluster.hub import NO_TELEMETRY
from llmb_run.config.cluster.layers import merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import Warn
from llmb_run.recipes.declarations import RecipeSetup
from llmb_run.recipes.launch.environment import gpu_variables
from llmb_run.recipes.setup.session import TICK_S, SetupSession
from llmb_run.recipes.setup_record import setup_folder
from llmb_run.runs.store import Store
from llmb_run.schedulers.slurm.client import login_environment
from llmb_run.schedulers.slurm.options import log_pattern

# These come with Grace processors, whatever the login node has.
_ARM_GPUS = ("gh200", "gb200", "gb300")
# These describe the launcher's own Python, and would confuse a recipe's.
_PYTHON_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME")
# srun reads these as SLURM_*, and sbatch as SBATCH_*.
_SRUN_OPTIONS = (
    *("ACCOUNT", "PARTITION", "QOS", "RESERVATION", "CONSTRAINT", "CLUSTERS"),
    *("GPUS_PER_NODE", "GPUS", "GRES"),
)


class Kind(Enum):
    """How a step relates to the others, and how it is known to be done."""

    # Its result appears atomically, so an existing one is used no matter who made it.
    FILE = "file"
    # Like FILE, but no task depends on it.
    TOOL = "tool"
    # Only the record can say that it has finished.
    RECORDED = "recorded"
    # Like RECORDED, and it runs again whenever an earlier step runs.
    TASK = "task"


@dataclass(frozen=True)
class SetupStep:
    """One thing to install."""

    # Shown as progress, and the step's key in the record.
    name: str
    kind: Kind
    # Changes when the step must be done again.
    fingerprint: str
    work: Callable[[], None]
    is_present: Callable[[], bool] = lambda: True
    # Added to the error message if it fails.
    advice: str = ""


@dataclass(frozen=True)
class RecipeContext:
    """One recipe that is being set up in one install."""

    cluster: Cluster
    recipe: Recipe
    declared: RecipeSetup
    warn: Warn
    session: SetupSession
    on_progress: Callable[[str], None]
    # Each venv that is built but not yet in use, keyed by the link that will point to it.
    new_venvs: dict[Path, Path] = field(default_factory=dict)

    @property
    def install(self) -> Path:
        return self.cluster.config.llmb_install

    @property
    def cache(self) -> Path:
        return self.install / ".cache"

    @property
    def workload_dir(self) -> Path:
        return Store(self.install).workload_dir(self.recipe.key)

    @property
    def clusters(self) -> str:
        """The value of sbatch's --clusters, or empty for the local cluster."""
        return self.cluster.slurm.gpu.get("SBATCH_CLUSTERS") or self.env.get("SBATCH_CLUSTERS", "")

    @property
    def node_architecture(self) -> str:
        config = self.cluster.config
        usual = "aarch64" if config.gpu_type in _ARM_GPUS else platform.machine()
        named = config.install.node_architecture or usual
        return {"arm64": "aarch64", "amd64": "x86_64"}.get(named, named)

    @cached_property
    def env(self) -> dict[str, str]:
        """The user's shell and the config's variables, with the caches in the install."""
        shell = {
            name: value
            for name, value in login_environment().items()
            if name not in _PYTHON_VARIABLES
        }
        # Home directories are small, and the nodes and other users may not see them.
        defaults = {
            "UV_CACHE_DIR": str(self.cache / "uv"),
            "UV_PYTHON_INSTALL_DIR": str(self.install / "venvs" / ".python"),
            "PIP_CACHE_DIR": str(self.cache / "pip"),
            "HF_TOKEN": _saved_token(),
            "PATH": os.defpath,
        }
        hub_home = self.cache / "huggingface"
        return {
            **merged_environment(self.cluster, self.recipe.key, {}, defaults | shell),
            **NO_TELEMETRY,
            # The recipes' jobs look only here.
            "HF_HOME": str(hub_home),
            "HF_HUB_CACHE": str(hub_home / "hub"),
            "LLMB_INSTALL": str(self.install),
            "LLMB_WORKLOAD": str(self.workload_dir),
            "GPU_TYPE": self.cluster.config.gpu_type,
        }

    def run(
        self,
        *command: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> None:
        """Run a program with its output on our stderr. Raise UserError if it fails."""
        self.session.run(command, cwd, env or self.env, name or Path(command[0]).name)

    def run_to_end(
        self, *command: str, cwd: Path, env: Mapping[str, str], name: str, submits: bool = False
    ) -> None:
        """Like `run`, but also wait for all the processes and Slurm jobs that it starts.

        With `submits`, it must submit a job that is named $SLURM_JOB_NAME.
        """
        with self.session.jobs(self.recipe.key, self.clusters) as jobs:
            check = partial(jobs.check, self.workload_dir, self.on_progress)
            env = jobs.tracking(env, setup_folder(self.install) / "bin")
            self.session.run(command, cwd, env, name, check)
            if submits:
                jobs.require_one()
            check()
            while not jobs.are_done():
                time.sleep(TICK_S)
                check()

    def run_job(self, arguments: str, env: Mapping[str, str]) -> None:
        """Submit a job and wait for all its parts. Raise UserError if one fails.

        `arguments` is a script with its arguments, or --wrap. It is expanded by bash.
        """
        output = shlex.quote(f"--output={log_pattern(self.workload_dir)}")
        line = f'sbatch --job-name="$SLURM_JOB_NAME" {output} {arguments}'
        folder = self.recipe.folder
        self.run_to_end("bash", "-c", line, cwd=folder, env=env, name="sbatch", submits=True)

    def slurm_variables(self, with_gpus: bool) -> dict[str, str]:
        """Return the variables that send sbatch and srun to the GPU or the CPU partition."""
        cluster = self.cluster
        variables = dict(cluster.slurm.cpu)
        if with_gpus:
            per_node = cluster.slurm.gres[1] or cluster.config.gpus_per_node or 1
            variables = gpu_variables(cluster, per_node, per_node)
        for option in _SRUN_OPTIONS:
            if f"SBATCH_{option}" in variables:
                variables[f"SLURM_{option}"] = variables[f"SBATCH_{option}"]
        return variables

    def put(self, new: Path, target: Path, keep_as: Path | None = None) -> Path | None:
        """Rename a finished draft into place. See `Journal.put`."""
        return self.session.journal.put(self.recipe.key, new, target, keep_as)


def _saved_token() -> str:
    """Return the token of `hf auth login`, which the hub would not find under another HF_HOME."""
    from huggingface_hub import get_token  # slow to import

    return get_token() or ""


def with_path(env: Mapping[str, str], folders: Sequence[Path]) -> dict[str, str]:
    """Return the variables with these folders at the start of the PATH."""
    return {**env, "PATH": os.pathsep.join([*map(str, folders), env["PATH"]])}
