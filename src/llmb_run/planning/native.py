"""Planning a job on our own training core: its spec, its nodes and what it asks of them."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn, validate
from llmb_run.config.recipe import Recipe, Size
from llmb_run.config.resources import RESOURCE_NAMES, Resources, seconds
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU
from llmb_run.contract.memory import estimate_gb
from llmb_run.contract.params.base import Problem
from llmb_run.contract.secrets import is_secret
from llmb_run.contract.spec import JobSpec
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Allocation, Native
from llmb_run.planning.memory import suggestion

_CORES_PER_GPU = 4
_ESTIMATE_MARGIN = 1.15
# Bash or the rank launcher gives these a meaning, and evaluates some of them.
_RESERVED = frozenset(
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


def caller_gpus_per_node() -> int | None:
    text = os.environ.get("GPUS_PER_NODE")
    if text and not (text.isdecimal() and int(text) > 0):
        raise UserError(f"GPUS_PER_NODE is '{text}'. Set it to a whole number, or unset it.")
    return int(text) if text else None


class NativePlanner:
    def __init__(self, cluster: Cluster, flags: Flags, warn: Warn) -> None:
        self._cluster = cluster
        self._config = cluster.config
        self._hardware = cluster.config.hardware
        self._flags = flags
        self._warn = warn

    def parse(self, recipe: Recipe, name: str, value: Any) -> Any:
        if name in RESOURCE_NAMES:
            return getattr(validate(Resources, {name: value}, None), name)
        return recipe.schema.parse({name: value})[name]

    def ranks_per_node(self, scale: int) -> int:
        per_node = self._node_size()
        if per_node is None or scale <= per_node:
            return scale
        if self._config.scheduler == "local":
            raise UserError(f"this machine has {per_node} devices (gpus_per_node). Lower --scale.")
        if scale % per_node:
            below = scale - scale % per_node
            raise UserError(
                f"nodes have {per_node} devices each. Use scale {below} or {below + per_node}."
            )
        return per_node

    def plan(
        self,
        recipe: Recipe,
        size: str,
        dtype: str,
        scale: int,
        profile: bool,
        env: Mapping[str, str],
        overrides: Mapping[str, Any],
    ) -> Native:
        config, schema = self._config, recipe.schema
        environment = self._environment(recipe, env)
        params = {name: value for name, value in overrides.items() if name not in RESOURCE_NAMES}
        given = schema.from_environment(os.environ) | schema.from_environment(environment) | params
        spec = schema.spec(size, dtype, scale, config.gpu_type, given, self._hardware)
        label = f"{recipe.key}_{size} {dtype} at scale {scale}"
        if spec.params.get("compile") and "compile" not in given and self._lacks_compiler(recipe):
            self._warn(
                f"{recipe.key} runs uncompiled, since the default image has no C compiler. Set "
                "kubeflow.image to one that has."
            )
            given["compile"] = False
            spec = schema.spec(size, dtype, scale, config.gpu_type, given, self._hardware)
        spec = replace(
            spec,
            profile=profile,
            profiler=config.profiler,
            peak_tflops=dict(config.peak_tflops),
            environment=sorted(environment),
            secrets=sorted(name for name in environment if is_secret(name, config.secrets)),
        )
        problems = schema.problems(spec)
        is_known = schema.knows_model(spec) and all(p.forceable for p in problems)
        needed_gb = estimate_gb(spec) if is_known else None
        problems += self._memory_problems(spec, needed_gb or 0)
        refusals = [
            problem.message + " --force submits it anyway." * problem.forceable
            for problem in problems
            if not (problem.forceable and self._flags.force)
        ]
        if refusals:
            raise UserError(*refusals)
        for text in [*(p.message for p in problems), *schema.warnings(spec, given)]:
            self._warn(f"{label}: {text}")
        return Native(
            spec, self._allocation(recipe, size, scale, overrides), environment, needed_gb
        )

    def _memory_problems(self, spec: JobSpec, needed_gb: float) -> list[Problem]:
        limit_gb = self._hardware.memory_gb
        if not limit_gb or needed_gb <= limit_gb:
            return []
        text = f"it needs about {needed_gb:.0f} GB on each device, which has {limit_gb:g} GB."
        if needed_gb > limit_gb * _ESTIMATE_MARGIN:
            return [Problem(f"{text} {suggestion(spec, limit_gb)}", forceable=True)]
        self._warn(f"{spec.workload}_{spec.model_size} at scale {spec.scale} may not fit: {text}")
        return []

    def _lacks_compiler(self, recipe: Recipe) -> bool:
        """True of the image that fine-tunes get on Kubeflow when the config names none."""
        is_finetune = recipe.metadata.general.workload_type == "finetune"
        on_kubeflow = self._config.scheduler == "kubeflow"
        return is_finetune and on_kubeflow and not self._cluster.pod_image(recipe.key)

    def _node_size(self) -> int | None:
        """None where all ranks share one machine, however many they are."""
        config = self._config
        if config.scheduler == "local":
            return None if config.gpu_type == CPU else config.gpus_per_node
        if config.gpu_type == CPU:
            return config.gpus_per_node
        size = config.gpus_per_node or caller_gpus_per_node() or self._cluster.slurm.gres[1]
        if not (size := size or self._hardware.per_node):
            raise UserError(
                f"{config.gpu_type} nodes vary. Set gpus_per_node in {self._cluster.path}."
            )
        return size

    def _environment(self, recipe: Recipe, env: Mapping[str, str]) -> dict[str, str]:
        environment = {
            **recipe.gpu_config(self._config.gpu_type).environment,
            **self._config.environment,
            **self._cluster.workload(recipe.key).environment,
            **env,
        }
        if reserved := sorted(_RESERVED & environment.keys()):
            raise UserError(f"{', '.join(reserved)} belongs to the shell or the ranks. Remove it.")
        return environment

    def _allocation(
        self, recipe: Recipe, size: str, scale: int, overrides: Mapping[str, Any]
    ) -> Allocation:
        of_size = recipe.metadata.sizes.get(size) or Size()
        asked: dict[str, Any] = {
            **recipe.metadata.run.resources.given(),
            **of_size.resources.given(),
            **self._cluster.resources,
            **self._cluster.workload(recipe.key).resources.given(),
            **{name: value for name, value in overrides.items() if name in RESOURCE_NAMES},
        }
        if time := self._flags.slurm_extras.get("time"):
            asked["time_limit"] = self.parse(recipe, "time_limit", time)
        ranks, on_cpu = self.ranks_per_node(scale), self._config.gpu_type == CPU
        exclusive = asked.get("exclusive", not on_cpu and ranks == self._node_size())
        cpus = asked.get(
            "cpus_per_node", None if exclusive else ranks * (1 if on_cpu else _CORES_PER_GPU)
        )
        if self._config.scheduler == "local":
            cpus = asked.get("cpus_per_node")
        if cpus is not None and cpus < ranks:
            raise UserError(f"cpus_per_node={cpus} leaves some of {ranks} ranks no core. Raise it.")
        memory = "0" if exclusive else f"{math.ceil(ranks * of_size.host_memory_gb_per_rank)}G"
        return Allocation(
            time_limit_s=seconds(asked.get("time_limit", "1h")),
            cpus_per_node=cpus,
            memory=asked.get("memory", memory),
            exclusive=exclusive,
            max_requeues=asked.get("max_requeues", 2),
            stop_grace_s=asked.get("stop_grace_s", 120),
        )
