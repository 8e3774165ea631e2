"""Planning a native workload's job: its spec, its variables and its allocation."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from llmb_run.config.cluster import hub
from llmb_run.config.cluster.layers import (
    IMAGE_VARIABLE,
    job_secrets,
    known_secrets,
    login_secrets,
    merged_environment,
)
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.estimate.layout_search import with_params
from llmb_run.contract.estimate.step_memory import Memory
from llmb_run.contract.kinds.base import InputReport, Resolved
from llmb_run.contract.params.base import INSTALL, Problem
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import (
    holds_secret,
    masked,
    param_variable,
    scrubbed,
    unmistakable,
)
from llmb_run.planning.allocation import allocate, ranks_per_node, with_sbatch_time
from llmb_run.planning.containers import container_for
from llmb_run.planning.flags import FORCE_HINT, Flags
from llmb_run.planning.job import Job, NativeJob
from llmb_run.planning.sizing import first_scale_that_fits, possible_scales

# The estimate is rough, so a job up to this far over the device's memory gets only a warning.
_ESTIMATE_MARGIN = 1.15
_SPEED_ONLY = "To measure only its speed, give --set save_model=false."
# Bash or the rank launcher uses these variables, and evaluates some of them.
_RESERVED_VARIABLES = frozenset(
    [
        "BASH_ENV",
        "BASHOPTS",
        "BASHPID",
        "EUID",
        "HISTCMD",
        "IFS",
        "LINENO",
        "OPTIND",
        "PPID",
        "PS4",
        "RANDOM",
        "SECONDS",
        "SHELLOPTS",
        "SRANDOM",
        "UID",
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
    ]
)


class NativePlanner:
    """Makes native jobs, and refuses those that would fail on the cluster."""

    def __init__(self, cluster: Cluster, flags: Flags, warn: Warn) -> None:
        self._cluster = cluster
        self._config = cluster.config
        self._flags = flags
        self._warn = warn
        self._known_secrets = known_secrets(cluster)
        # A sweep asks for the same model many times.
        self._config_text = cache(hub.config_text)

    def plan(self, job: Job) -> NativeJob:
        """Complete a job with its spec, variables and allocation. Raise UserError if invalid."""
        config = self._config
        recipe = job.recipe
        environment = self._environment(recipe, job.env)
        resolved, given = self._resolve(
            recipe, job.model_size, job.dtype, job.scale, environment, job.overrides
        )
        spec = replace(
            resolved.spec,
            profile=job.profile,
            profiler=config.profiler,
            peak_tflops=dict(config.peak_tflops),
        )
        spec = self._with_safe_saving(recipe, spec, given)
        inputs = recipe.schema.kind.check_inputs(spec, recipe.bundled)
        memory = self._check(job, spec, given, inputs)
        known = job_secrets(self._known_secrets, config.secrets, environment, job.overrides)
        repeated = unmistakable(known)
        secret_params = self._secret_params(recipe, spec, repeated)
        carriers = {param_variable(name): value for name, value in secret_params.items()}
        environment |= carriers
        listed = [*config.secrets, *carriers, IMAGE_VARIABLE]
        spec = replace(
            spec,
            params=spec.params | masked(secret_params, config.secrets, repeated),
            environment=sorted(environment),
            secrets=sorted(
                name
                for name, value in environment.items()
                if holds_secret(name, value, listed, repeated)
            ),
        )
        if self._flags.placement.options.get("export", "ALL") != "ALL":
            self._warn("--slurm-arg export has no effect: a native job gets all variables.")
        ranks = ranks_per_node(self._cluster, job.scale)
        resources = with_sbatch_time(
            self._cluster, job.overrides, self._flags.placement, job.env, environment
        )
        job = replace(job, known_secrets=known, nodes=job.scale // ranks, ranks_per_node=ranks)
        planned = NativeJob(
            **vars(job),
            spec=spec,
            allocation=allocate(self._cluster, recipe, job.model_size, ranks, resources),
            environment=environment,
            container=container_for(self._cluster, recipe, spec, self._warn),
            memory=memory,
            layouts=resolved.layouts,
            data_files=inputs.files,
        )
        if planned.is_serving and planned.nodes > 1 and not config.has_storage:
            raise UserError(
                f"its pods keep in step through a shared folder. Set kubeflow.volume_claim in "
                f"{self._cluster.path}, or use one node."
            )
        return planned

    def params(
        self,
        recipe: Recipe,
        size: str,
        dtype: str,
        scale: int,
        job_env: Mapping[str, str],
        overrides: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Return the parameters that such a job would have, without checking the job."""
        environment = self._environment(recipe, job_env)
        resolved, _ = self._resolve(recipe, size, dtype, scale, environment, overrides)
        return resolved.spec.params

    def smallest_scale(self, job: Job, start: int = 1) -> int | None:
        """Return the smallest scale from `start` at which the job plans and fits, or None."""
        recipe = job.recipe
        environment = self._environment(recipe, job.env)
        listed = [
            supported.narrowed(job.proxy, self._flags.exact_scales)
            for supported in recipe.supported_scales(self._config.gpu_type, self._config.hardware)
            if (supported.size, supported.dtype) == (job.model_size, job.dtype)
        ]
        scales = [
            scale
            for scale in possible_scales(self._cluster)
            if scale >= start
            and (self._flags.force or any(each.allows_by_name(scale) for each in listed))
        ]

        def spec_at(scale: int) -> JobSpec:
            size, dtype = job.model_size, job.dtype
            return self._resolve(recipe, size, dtype, scale, environment, job.overrides)[0].spec

        return first_scale_that_fits(recipe.schema, scales, spec_at)

    def _resolve(
        self,
        recipe: Recipe,
        size: str,
        dtype: str,
        scale: int,
        environment: Mapping[str, str],
        overrides: Mapping[str, Any],
    ) -> tuple[Resolved, dict[str, Any]]:
        """Return the resolved spec, and the parameters that the user gave."""
        schema = recipe.schema
        gpu_type = self._config.gpu_type
        params = {name: value for name, value in overrides.items() if name not in RESOURCE_NAMES}
        given = schema.from_environment(os.environ) | schema.from_environment(environment) | params
        given |= self._install_folders(recipe, size, dtype, given)
        hardware = replace(self._config.hardware, per_node=ranks_per_node(self._cluster, scale))

        def read_hub(model: str, may_download: bool) -> str | None:
            settings = hub.hub_settings(self._cluster, recipe.key, environment)
            return self._config_text(settings, model, may_download)

        resolved = schema.resolve(size, dtype, scale, gpu_type, given, hardware, read_hub)
        compiles = resolved.spec.params.get("compile")
        if compiles and "compile" not in given and self._lacks_compiler(recipe):
            self._warn(
                f"{recipe.key} runs uncompiled, since the default image has no C compiler. Set "
                "kubeflow.image to one that has."
            )
            given["compile"] = False
            resolved = schema.resolve(size, dtype, scale, gpu_type, given, hardware, read_hub)
        return resolved, given

    def _install_folders(
        self, recipe: Recipe, size: str, dtype: str, given: Mapping[str, Any]
    ) -> dict[str, str | None]:
        """Return the folder for each parameter that stands for the install's file system."""
        schema = recipe.schema
        names = [name for name, declared in schema.params.items() if declared.folders]
        values = {**schema.defaults(size, dtype, self._config.gpu_type), **given} if names else {}
        folders = {name: self._config.storage_root for name in names if values[name] == INSTALL}
        if folders and not self._config.has_storage:
            raise UserError(
                f"{recipe.key} needs a file system that its pods share. Set kubeflow.volume_claim "
                f"in {self._cluster.path}."
            )
        return folders

    def _with_safe_saving(self, recipe: Recipe, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        """Return the spec, with `save_model` off if the model is neither usable nor asked for.

        A user who sets `save_model` or brings a data set wants the model, so that job is refused.
        """
        params = recipe.schema.kind.params.of(spec.params)
        if not isinstance(params, TrainParams):
            return spec
        has_storage = self._config.has_storage
        lost = f"would be lost with the pods. Set kubeflow.volume_claim in {self._cluster.path}."
        outputs = {
            "Checkpoints": params.checkpoint_interval,
            "Traces": spec.profile,
            "TensorBoard logs": given.get("tensorboard"),  # by default they only repeat the events
        }
        for output, is_written in outputs.items():
            if is_written and not has_storage:
                raise UserError(f"{output} {lost}")

        why_untrained = params.why_it_cannot_learn(spec)
        if not params.save_model or (has_storage and not why_untrained):
            return spec
        if "save_model" not in given and "dataset" not in given:
            why = (
                "it would be nearly untrained"
                if has_storage
                else "kubeflow.volume_claim is not set"
            )
            self._warn(
                f"{recipe.key}_{spec.model_size} at scale {spec.scale} saves no model, since {why}."
            )
            return with_params(spec, save_model=False)
        if not has_storage:
            raise UserError(f"The model {lost} {_SPEED_ONLY}")
        if not self._flags.force:
            raise UserError(f"{why_untrained} {_SPEED_ONLY} --force saves it anyway.")
        return spec

    def _check(
        self, job: Job, spec: JobSpec, given: Mapping[str, Any], inputs: InputReport
    ) -> Memory | None:
        """Refuse the spec or warn about it. Return its memory estimate, if it has one."""
        schema = job.recipe.schema
        problems = schema.problems(spec)
        can_estimate = all(problem.forceable for problem in problems)
        memory = schema.kind.memory(spec) if can_estimate else None
        problems += self._memory_problems(job, spec, memory)
        problems += [Problem(text, forceable=True) for text in inputs.refusals]
        for text in inputs.warnings:
            self._warn(text)
        refusals = []
        for problem in problems:
            if not problem.forceable:
                refusals.append(problem.message)
            elif not self._flags.force:
                refusals.append(problem.message + FORCE_HINT)
        if refusals:
            raise UserError(*refusals)
        for text in [*(problem.message for problem in problems), *schema.warnings(spec, given)]:
            self._warn(f"{job.label}: {text}")
        return memory

    def _memory_problems(self, job: Job, spec: JobSpec, memory: Memory | None) -> list[Problem]:
        limit_gb = self._config.hardware.memory_gb
        kind = job.recipe.schema.kind
        if memory is None and spec.scale < kind.fewest_devices(spec):
            # Its layout is invalid, and correcting that would not be enough.
            scale = self.smallest_scale(job)
            advice = f"Try --scale {scale}." if scale else "Try more devices."
            return [Problem(f"its weights and optimizer state alone do not fit. {advice}")]
        if not (limit_gb and memory) or memory.total <= limit_gb:
            return []
        text = (
            f"it needs about {memory.total:.0f} GB on each device, which has {limit_gb:g} GB. "
            + kind.memory_advice(spec, limit_gb, self.smallest_scale(job))
        )
        if memory.total > limit_gb * _ESTIMATE_MARGIN:
            return [Problem(text, forceable=True)]
        self._warn(f"{spec.workload}_{spec.model_size} at scale {spec.scale} may not fit: {text}")
        return []

    def _secret_params(self, recipe: Recipe, spec: JobSpec, known: list[str]) -> dict[str, str]:
        """Return the secret parameters. They reach the job as variables, never in a file."""
        defaults = recipe.schema.defaults(spec.model_size, spec.dtype, spec.gpu_type)
        found = {}
        for name, value in spec.params.items():
            declared = recipe.schema.params[name]
            if declared.type is not str or declared.choices or declared.path:
                continue
            # A workload's default value is not a secret, whatever the parameter is called.
            is_plain_default = value == defaults[name] and scrubbed(value) == value
            if not is_plain_default and holds_secret(name, value, self._config.secrets, known):
                found[name] = value
        return found

    def _lacks_compiler(self, recipe: Recipe) -> bool:
        """Whether the job would run in the default image for fine-tunes, which has no compiler."""
        return (
            self._config.traits.has_default_images
            and recipe.metadata.general.workload_type == "finetune"
            and not self._cluster.pod_image(recipe.key)
        )

    def _environment(self, recipe: Recipe, job_env: Mapping[str, str]) -> dict[str, str]:
        defaults = recipe.gpu_config(self._config.gpu_type).environment
        # Listing the user's own secrets here passes them on to containers and pods.
        base = login_secrets(self._cluster) | defaults
        environment = merged_environment(self._cluster, recipe.key, job_env, base)
        if reserved := sorted(_RESERVED_VARIABLES & environment.keys()):
            raise UserError(
                f"{', '.join(reserved)} is reserved by the shell or the rank launcher. Remove it."
            )
        return environment
