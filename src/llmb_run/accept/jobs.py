"""Plans the ordinary jobs that make up each stage."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from llmb_run.accept.node_sizes import usual_size
from llmb_run.accept.record import AcceptanceRequest
from llmb_run.accept.stages.base import NOTHING_EARLIER, Earlier, JobSetting, Params, Stage
from llmb_run.accept.stages.levels import stages_of
from llmb_run.accept.stages.training import TRAINER
from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.hub import hf_home
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.request import JobRequest
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.hardware import CPU, hardware_of
from llmb_run.contract.json_types import is_number
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import NativeJob, native_jobs
from llmb_run.planning.planner import Planner
from llmb_run.schedulers.base import NodePool, Scheduler
from llmb_run.topology.tree import Topology

# Training uses the first of these that fits on one node.
_MODEL_SIZES = ("8b", "1b", "tiny")
# The tiny model's defaults are for a smoke test, and too short to time.
_TINY_PARAMS = {"batch_size": 16, "max_steps": 40}
# accept sets these itself.
_OWN_PARAMS = (
    "topology",
    "pair_tolerance",
    "known_gb_per_s",
    "burn_in_s",
    "max_requeues",
    "nodes",
    "meeting_dir",
    "address",
    "meeting_size",
    "path",
)
# More of one of these makes a stronger test. Larger sizes would lose the published figures.
_LENGTHS = ("_seconds", "iterations", "max_steps", "storage_mb", "storage_turns", "storage_max_gb")


class StageJobs:
    """Plans a stage's job for a given set of nodes."""

    def __init__(self, scheduler: Scheduler, request: AcceptanceRequest, warn: Warn) -> None:
        self._scheduler = scheduler
        self._cluster = scheduler.cluster
        self._request = request
        self._topology = Topology.parse(request.topology)
        self._catalog = Catalog.for_acceptance(self._cluster, warn)
        self._catalog.recipes |= site_checks(self._cluster, list(request.checks), warn)
        self._catalog.installed_keys = list(self._catalog.recipes)
        self._planner = Planner(self._cluster, self._catalog, Flags(), warn)
        self._planned: dict[tuple[object, ...], NativeJob] = {}
        self.stages = stages_of(request.level, request.has_fabric, request.checks)
        self._check_overrides()

    def job(
        self,
        stage: Stage,
        nodes: Sequence[str],
        together: Sequence[str] = (),
        batch: str = "",
        earlier: Earlier = NOTHING_EARLIER,
    ) -> NativeJob:
        """Return a stage's job. `together` are the nodes of all the jobs of its batch."""
        # A job over several nodes knows nothing of the others.
        key = (stage.name, len(nodes), batch, *(() if stage.is_solo else nodes))
        if key not in self._planned:
            setting = self._setting(stage, (stage.is_solo and together) or nodes, batch, earlier)
            self._planned[key] = self._plan(stage, len(nodes), setting)
        request = self._request
        placement = self._scheduler.placement(nodes, request.partition, request.reservation)
        return replace(self._planned[key], placement=placement)

    def meeting_dir(self, batch: str) -> Path:
        """Return the folder in which a batch's jobs find each other. Containers mount the cache."""
        return hf_home(self._cluster).parent / "meetings" / batch

    def harmless_overrides(self) -> list[str]:
        """Return the parameters of `--set` that leave every test at least as strong."""
        weakening = set()
        for stage in self.stages:
            recipe = self._recipe(stage)
            setting = self._setting(stage, [], "", NOTHING_EARLIER)
            usual = {**setting.usual, **self._level_params(stage, setting)}
            for name in self._request.overrides.keys() & recipe.schema.params.keys():
                if not recipe.schema.params[name].changes_work:
                    continue
                given = recipe.schema.parse({name: self._request.overrides[name]})[name]
                is_length = name.endswith(_LENGTHS) and name in usual and is_number(given)
                if not (is_length and given >= float(str(usual[name]))):
                    weakening.add(name)
        return [name for name in self._request.overrides if name not in weakening]

    def _setting(
        self, stage: Stage, nodes: Sequence[str], batch: str, earlier: Earlier
    ) -> JobSetting:
        config = self._cluster.config
        defaults = self._recipe(stage).schema.defaults(
            *self._size_and_dtype(stage), config.gpu_type
        )
        request = self._request
        return JobSetting(
            config=config,
            level=request.level,
            duration_s=request.duration_s,
            usual=numbers_in(defaults),
            nodes=nodes,
            meeting_dir=self.meeting_dir(batch),
            topology=self._topology,
            earlier=earlier,
            paths=request.paths,
        )

    def _level_params(self, stage: Stage, setting: JobSetting) -> Params:
        is_tiny = stage.workload == TRAINER and self._model_size == "tiny"
        return {**(_TINY_PARAMS if is_tiny else {}), **stage.params(setting)}

    def _plan(self, stage: Stage, nodes: int, setting: JobSetting) -> NativeJob:
        recipe = self._recipe(stage)
        overrides = {
            name: value
            for name, value in self._request.overrides.items()
            if name in recipe.schema.params or name in RESOURCE_NAMES
        }
        # A requeue would hide the failure that we are looking for.
        params = {
            "max_requeues": 0,
            **self._level_params(stage, setting),
            **overrides,
            **stage.own_params(setting),
        }
        size, dtype = self._size_and_dtype(stage)
        request = JobRequest(
            target=f"{recipe.key}_{size}",
            dtypes=[dtype],
            scales=[nodes * self._request.devices],
            params={name: [str(value)] for name, value in params.items()},
        )
        [job] = native_jobs(self._planner.plan([request]))
        return job

    def _size_and_dtype(self, stage: Stage) -> tuple[str, str]:
        recipe = self._recipe(stage)
        if stage.workload == TRAINER:
            return self._model_size, self._catalog.scales_of_size(recipe, self._model_size)[0].dtype
        supported = self._catalog.supported_scales(recipe)
        if not supported:
            raise UserError(
                f"acceptance.checks: {recipe.path} has no size for {self._catalog.gpu_type}. "
                "Add one, or remove the check."
            )
        return supported[0].size, supported[0].dtype

    @cached_property
    def _model_size(self) -> str:
        catalog = self._catalog
        recipe = catalog.recipes[TRAINER]
        for size in _MODEL_SIZES[:-1] if catalog.hardware.memory_gb else ():
            dtypes = [item.dtype for item in catalog.supported_scales(recipe) if item.size == size]
            if dtypes and recipe.schema.kind.fits(
                recipe.schema.spec(
                    size, dtypes[0], self._request.devices, catalog.gpu_type, {}, catalog.hardware
                )
            ):
                return size
        return _MODEL_SIZES[-1]

    def _recipe(self, stage: Stage) -> Recipe:
        return self._catalog.recipes[stage.workload]

    def _check_overrides(self) -> None:
        request = self._request
        recipes = map(self._recipe, stages_of(request.level, True, request.checks))
        known = {*RESOURCE_NAMES, *(name for recipe in recipes for name in recipe.schema.params)}
        known.difference_update(_OWN_PARAMS)
        for name in request.overrides.keys() - known:
            raise UserError(
                f"--set: no stage of this level takes '{name}'.{suggest(name, sorted(known))} "
                "docs/acceptance.md lists their parameters."
            )


def numbers_in(params: Mapping[str, object]) -> dict[str, float]:
    return {
        name: value
        for name, value in params.items()
        if isinstance(value, int | float) and is_number(value)
    }


def sizes_of(params: Mapping[str, object], devices: int) -> dict[str, float]:
    """Return a job's parameters as strengths. `rails=0` stands for all of them."""
    sizes = numbers_in(params)
    if "rails" in sizes:
        sizes["rails"] = min(sizes["rails"] or devices, devices)
    return sizes


def site_checks(cluster: Cluster, keys: Sequence[str], warn: Warn) -> dict[str, Recipe]:
    """Return the workloads of the site's own checks."""
    recipes = Catalog(cluster, warn).recipes if keys else {}
    for key in keys:
        if key not in recipes:
            raise UserError(
                f"{cluster.path}: acceptance.checks lists '{key}', which is no workload."
                f"{suggest(key, recipes)} Put its folder in llmb_repo, or remove it."
            )
        if not recipes[key].native or key == TRAINER:
            raise UserError(
                f"{cluster.path}: acceptance.checks lists '{key}', which is not a check. "
                "docs/adding-a-check.md shows how to write one."
            )
    return {key: recipes[key] for key in keys}


def cluster_for_stages(
    cluster: Cluster, devices: int, warn: Warn, other_gpu_types: Sequence[str] = ()
) -> Cluster:
    """Return the cluster with this node size, and without an outside recipe's settings."""
    config = cluster.config
    settings = dict(config.workloads.config)
    if not Catalog(cluster, warn).recipes[TRAINER].bundled:
        settings.pop(TRAINER, None)
    changes: dict[str, object] = {
        "gpus_per_node": devices,
        "workloads": config.workloads.model_copy(update={"config": settings}),
    }
    # In a mixed partition, the model must fit on the smallest GPU.
    sizes = [hardware_of(name).memory_gb for name in other_gpu_types]
    if (smallest := min(filter(None, sizes), default=None)) and config.hardware.memory_gb:
        changes["device_memory_gb"] = min(smallest, config.hardware.memory_gb)
    return replace(cluster, config=config.model_copy(update=changes))


def devices_to_test(
    cluster: Cluster, pool: NodePool | None, nodes: Sequence[str], warn: Warn
) -> int:
    """Return the devices to test on a node. A CPU machine gets two, so that each has a peer."""
    config = cluster.config
    if config.gpu_type == CPU:
        return config.gpus_per_node or (
            min(os.cpu_count() or 1, 2) if config.traits.single_machine else 1
        )
    if not config.hardware.is_gpu:
        raise UserError(f"accept tests GPUs and CPUs, not {config.gpu_type}. Use `submit`.")
    counts = [pool.gpus[node] for node in nodes if node in pool.gpus] if pool else []
    listed = usual_size(counts, config.acceptance.contract.gpus_per_node)
    if pool and pool.allocated_gpus is not None and listed and not pool.allocated_gpus:
        raise UserError(
            f"This allocation has no GPUs. Ask for them, as with --gpus-per-node={listed}."
        )
    size = (pool and pool.allocated_gpus) or listed or config.acceptance.contract.gpus_per_node
    if not size and os.environ.get("GPUS_PER_NODE") and not config.gpus_per_node:
        warn("GPUS_PER_NODE decides how many GPUs of each node are tested.")
    if size := size or node_size.for_native_jobs(cluster):
        return size
    raise UserError(f"Set gpus_per_node in {cluster.path}, so that every GPU is tested.")
