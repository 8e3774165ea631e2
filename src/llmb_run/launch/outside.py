"""Outside recipes: scripts that learn their job from the environment and bring their own stack."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.config.recipe import for_gpu
from llmb_run.config.slurm import GRES_VARIABLE
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.contract.secrets import is_secret, masked, scrubbed, secret_values
from llmb_run.launch import commands
from llmb_run.launch.quoting import log_pattern, quote
from llmb_run.launch.sbatch_options import default_segment, gpu_request
from llmb_run.launch.scheduler import Refused
from llmb_run.launch.slurm import Slurm
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run

CONFIGURED = "configured_sbatch"
_SBATCH_TYPES = ("sbatch", CONFIGURED)
_SELF_SUBMITTING = ("nemo", "megatron_bridge")
_EXTRAS_VARIABLE = "ADDITIONAL_SLURM_PARAMS"
_OPTIMIZATION_NAMES = {
    "mbs": "micro_batch_size",
    "gbs": "global_batch_size",
    "cp": "context_parallel_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
}
# Recipes split CONFIG_OVERRIDES into words and write them into scripts of their own.
_ONE_SAFE_WORD = re.compile(r"[\w@%+=:,./^-]*")


@dataclass(frozen=True)
class OutsideJob:
    cluster: Cluster
    job: Job
    cluster_name: str | None
    dump_env: bool
    warn: Warn

    @property
    def kind(self) -> str:
        return self.job.recipe.metadata.run.launcher_type

    @property
    def workload_dir(self) -> Path:
        return self.cluster.config.llmb_install / "workloads" / self.job.recipe.key

    def check(self) -> None:
        recipe, settings = self.job.recipe, self.cluster.workload(self.job.recipe.key)
        if self.kind not in (*_SBATCH_TYPES, *_SELF_SUBMITTING):
            known = ", ".join((*_SBATCH_TYPES, *_SELF_SUBMITTING))
            raise UserError(
                f"{recipe.path}: run.launcher_type '{self.kind}' is unknown. Use {known}."
            )
        if not (recipe.folder / recipe.script).is_file():
            raise UserError(
                f"{recipe.folder / recipe.script} is missing. Correct run.launch_script."
            )
        if self.kind in _SBATCH_TYPES:
            if self.job.nodes is None:
                raise UserError(
                    f"Set gpus_per_node in {self.cluster.path}: node sizes vary for this GPU."
                )
            return
        if not os.access(recipe.folder / recipe.script, os.X_OK):
            raise UserError(
                f"{recipe.folder / recipe.script} is not executable. Run chmod +x on it."
            )
        if not (
            settings.venv_type
            and settings.venv_path
            and (settings.venv_path / "bin/python3").exists()
        ):
            raise UserError(
                f"{recipe.key} needs workloads.config.{recipe.key}.venv_type, and a venv_path that "
                f"holds bin/python3, in {self.cluster.path}."
            )
        for tool in ("nsys", "cuda_cupti_lib") if self.job.profile else ():
            if version := for_gpu(recipe.metadata.tools.get(tool), self.cluster.config.gpu_type):
                folder = self.cluster.config.llmb_install / "tools" / tool / version
                if not folder.exists():
                    raise UserError(
                        f"Profiling {recipe.key} needs {folder}. Install it, or drop -p."
                    )
                if str(folder) not in self.environment(folder).get("RUN_CONF_MOUNTS", ""):
                    self.warn(
                        f"The image's own {tool} is used unless RUN_CONF_MOUNTS mounts {folder} "
                        "over it."
                    )

    def handle(self, after_job_id: int) -> Json:
        if self.kind in _SELF_SUBMITTING:
            return {}
        name = self.job.slurm_extras.get("job-name") or self.job.name
        workdir = self.job.slurm_extras.get("chdir") or str(self.job.recipe.folder.resolve())
        return {"name": name, "workdir": workdir, "after_job_id": after_job_id}

    def show(self, run_dir: Path) -> str:
        """The same launch as a shell script, but for the secrets."""
        changed = {k: v for k, v in self.environment(run_dir).items() if os.environ.get(k) != v}
        lines = [
            f"export {name}={quote(value)}"
            for name, value in masked(changed, self.job.secrets).items()
        ]
        sbatch = ["sbatch", "--parsable"] * (self.kind in _SBATCH_TYPES)
        command = " ".join(map(quote, [*sbatch, *self._arguments(run_dir)]))
        return "\n".join(
            ["#!/bin/bash", f"cd {quote(self.job.recipe.folder)} || exit 1", *lines, command, ""]
        )

    def submit(self, run: Run, slurm: Slurm) -> None:
        env, folder = self.environment(run.dir), self.job.recipe.folder
        if self.kind in _SBATCH_TYPES:
            slurm.sbatch(run, self._arguments(run.dir), env, folder)
            return
        answer = commands.run(self._arguments(run.dir), env, folder, timeout_s=None)
        tasks = _task_blocks(answer.out)
        if not answer.ok or len(tasks) != 1:
            said = "\n".join(f"{answer.out}\n{answer.error}".strip().splitlines()[-30:])
            reported = ", ".join(job_id for job_id, _ in tasks) or "none"
            raise Refused(
                f"{folder / self.job.recipe.script} exited with {answer.code}; it must exit with 0 "
                "and "
                f"report one job (reported: {reported}).\n"
                + scrubbed(said, secret_values(env, self.job.secrets))
            )
        run.save(job_id=tasks[0][0], output_dir=str(folder / tasks[0][1]))

    def environment(self, run_dir: Path) -> dict[str, str]:
        config, job = self.cluster.config, self.job
        env = commands.outside_any_job() | {
            "LLMB_INSTALL": str(config.llmb_install),
            "MODEL_SIZE": job.model_size,
            "DTYPE": job.dtype,
            "JOB_TOTAL_GPUS": str(job.scale),
            "GPU_TYPE": config.gpu_type,
            **self._slurm_variables(),
        }
        if job.profile:
            env["ENABLE_PROFILE"] = "true"
        if self.cluster_name == "eos":
            env.setdefault("ENABLE_VBOOST", "true")
        env |= {
            **config.environment,
            **self.cluster.workload(job.recipe.key).environment,
            **job.env,
        }
        env |= {name.upper(): str(value) for name, value in job.overrides.items()}
        if job.slurm_extras and _EXTRAS_VARIABLE in env:
            raise UserError(
                f"{_EXTRAS_VARIABLE} is set, and so are Slurm flags. Use one of the two."
            )
        if self.kind in _SBATCH_TYPES:
            return self._for_sbatch(env, run_dir)
        return self._for_self_submitting(env)

    def _slurm_variables(self) -> dict[str, str]:
        slurm = self.cluster.slurm
        variables = dict(slurm.gpu)
        if slurm.gpu_request:
            variables.pop(GRES_VARIABLE, None)
            per_node = slurm.gres[1] or self.job.ranks_per_node or self.job.scale
            for name, value in gpu_request(self.cluster, per_node, self.job.scale).items():
                variables[f"SBATCH_{name.upper().replace('-', '_')}"] = str(value)
        return variables

    def _for_sbatch(self, env: dict[str, str], run_dir: Path) -> dict[str, str]:
        overrides = {name.lower(): value for name, value in self.job.overrides.items()}
        if code := [
            f"model.{_OPTIMIZATION_NAMES[k]}={v}"
            for k, v in overrides.items()
            if k in _OPTIMIZATION_NAMES
        ]:
            env |= {"OPTIMIZATION_NAME": "cc", "OPTIMIZATION_CODE": " ".join(code)}
        if self.job.env:
            env["LLMB_CONTAINER_ENV"] = ",".join(self.job.env)
        if self.kind == CONFIGURED:
            env["LLMB_EXPERIMENT_DIR"] = str(run_dir)
            env.pop("SBATCH_SEGMENT_SIZE", None)
        return env

    def _for_self_submitting(self, env: dict[str, str]) -> dict[str, str]:
        settings, job = self.cluster.workload(self.job.recipe.key), self.job
        env.pop("PYTHONHOME", None)
        env["PATH"] = f"{settings.venv_path}/bin{os.pathsep}{env.get('PATH', os.defpath)}"
        env["CONDA_PREFIX" if settings.venv_type == "conda" else "VIRTUAL_ENV"] = str(
            settings.venv_path
        )
        words = ["--dump_env"] * (self.dump_env and self.kind == "megatron_bridge")
        for name, value in job.env.items():
            if is_secret(name, job.secrets) or not _ONE_SAFE_WORD.fullmatch(value):
                self.warn(
                    f"{name} is exported, but kept out of CONFIG_OVERRIDES: it is secret or not "
                    "one word."
                )
            else:
                words.append(f"-E {name}={value}")
        if words:
            env["CONFIG_OVERRIDES"] = " ".join([env.get("CONFIG_OVERRIDES", ""), *words]).strip()
        if job.slurm_extras:
            if any(";" in (value or "") for value in job.slurm_extras.values()):
                raise UserError(
                    f"{job.recipe.key} splits Slurm flags at ';'. Remove it from the value."
                )
            env[_EXTRAS_VARIABLE] = ";".join(_spelt(*extra) for extra in job.slurm_extras.items())
        if job.profile and env.get("ENABLE_GPU_METRICS", "").lower() == "true":
            env.setdefault("GPU_METRICS_NODES", "0")
        return env

    def _arguments(self, run_dir: Path) -> list[str]:
        job = self.job
        script = str(job.recipe.folder / job.recipe.script)
        if self.kind in _SELF_SUBMITTING:
            return [script]
        extras = dict(job.slurm_extras)
        if self.kind == CONFIGURED and job.nodes and (segment := self._segment(job.nodes)):
            extras.setdefault("segment", segment)
        return [
            f"--output={log_pattern(run_dir if self.kind == CONFIGURED else self.workload_dir)}",
            *("-J", job.name, "-N", str(job.nodes), f"--ntasks-per-node={job.ranks_per_node}"),
            *(f"--{_spelt(*extra)}" for extra in extras.items()),
            script,
        ]

    def _segment(self, nodes: int) -> str:
        own = self.cluster.workload(self.job.recipe.key).environment
        layers = {
            **os.environ,
            **self.cluster.slurm.gpu,
            **self.cluster.config.environment,
            **own,
            **self.job.env,
        }
        return layers.get("SBATCH_SEGMENT_SIZE") or str(default_segment(self.cluster, nodes) or "")


def _spelt(name: str, value: str | None) -> str:
    return name if value is None else f"{name}={value}"


def _task_blocks(output: str) -> list[tuple[str, str]]:
    """The id and directory of each job that a self-submitting recipe reports."""
    tasks = []
    plain = re.sub(r"\x1b\[[0-9;]*m", "", output)
    for block in re.findall(r"^Task 0:.*(?:\n[ \t]*\S.*)*", plain, re.M):
        job_id = re.search(r"^\s*- Job id: *(\d+)", block, re.M)
        folder = re.search(r"^\s*- Local Directory: *(.*\S)", block, re.M)
        if job_id and folder:
            tasks.append((job_id[1], folder[1]))
    return tasks
