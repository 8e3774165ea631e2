"""Plans the ordinary jobs that make up each stage."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from llmb_run.accept.evidence import STAGES, Stage
from llmb_run.accept.record import AcceptanceRequest
from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.request import JobRequest
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.hardware import CPU
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import NativeJob, native_jobs
from llmb_run.planning.planner import Planner
from llmb_run.schedulers.base import Scheduler
from llmb_run.topology.tree import Topology

_TRAINER = "pretrain_llama3.1"
_WORKLOADS: dict[Stage, str] = {
    "nodes": "accept_node",
    "fabric": "accept_fabric",
    "collectives": "accept_collectives",
    "training": _TRAINER,
    "scaling": _TRAINER,
    "burn-in": "accept_node",
}
# Training uses the first of these that fits on one node.
_MODEL_SIZES = ("8b", "1b", "tiny")
# The tiny model's defaults are for a smoke test, and too short to time.
_TINY_PARAMS = {"batch_size": 16, "max_steps": 40}
_BURN_IN_MARGIN_S = 1200
# accept sets these itself.
_OWN_PARAMS = ("topology", "pair_tolerance", "known_gb_per_s", "burn_in_s", "max_requeues")


class StageJobs:
    """Plans a stage's job for a given set of nodes."""

    def __init__(self, scheduler: Scheduler, request: AcceptanceRequest, warn: Warn) -> None:
        self._scheduler = scheduler
        self._cluster = scheduler.cluster
        self._request = request
        self._catalog = Catalog.for_acceptance(self._cluster, warn)
        self._planner = Planner(self._cluster, self._catalog, Flags(), warn)
        self._planned: dict[tuple[Stage, int], NativeJob] = {}
        self._per_node = _devices_per_node(self._cluster)
        self._check_overrides()

    def job(self, stage: Stage, nodes: Sequence[str], known_rate: float = 0) -> NativeJob:
        """Return the stage's job. `known_rate` is the rate that healthy ports have reached."""
        if stage == "fabric":
            job = self._plan(stage, len(nodes), self._fabric_params(nodes, known_rate))
        else:
            if (stage, len(nodes)) not in self._planned:
                self._planned[stage, len(nodes)] = self._plan(stage, len(nodes), {})
            job = self._planned[stage, len(nodes)]
        request = self._request
        placement = self._scheduler.placement(nodes, request.partition, request.reservation)
        return replace(job, placement=placement)

    def _plan(self, stage: Stage, nodes: int, own_params: Mapping[str, object]) -> NativeJob:
        recipe = self._recipe(stage)
        # A requeue would hide the failure that we are looking for.
        params: dict[str, object] = {"max_requeues": 0}
        size = "default"
        if recipe.key == _TRAINER:
            size = self._model_size
            if size == "tiny":
                params |= _TINY_PARAMS
        config = self._cluster.config
        if stage == "nodes" and not config.has_storage:
            params["storage_mb"] = 0
        params |= {
            name: value
            for name, value in self._request.overrides.items()
            if name in recipe.schema.params or name in RESOURCE_NAMES
        }
        dtype = self._catalog.scales_of_size(recipe, size)[0].dtype
        if stage == "burn-in":
            usual = recipe.schema.defaults(size, dtype, config.gpu_type)["hang_timeout_s"]
            duration_s = self._request.duration_s
            params |= {
                "burn_in_s": duration_s,
                # Its last window may begin just before the end.
                "hang_timeout_s": round(1.1 * duration_s) + usual,
                "time_limit": f"{round(1.1 * duration_s) + _BURN_IN_MARGIN_S}s",
            }
        request = JobRequest(
            target=f"{recipe.key}_{size}",
            dtypes=[dtype],
            scales=[nodes * self._per_node],
            params={name: [str(value)] for name, value in {**params, **own_params}.items()},
        )
        [job] = native_jobs(self._planner.plan([request]))
        return job

    def _fabric_params(self, nodes: Sequence[str], known_rate: float) -> dict[str, object]:
        params: dict[str, object] = {
            "pair_tolerance": self._cluster.config.acceptance.tolerance.get(PAIR_BANDWIDTH, 0),
            "known_gb_per_s": known_rate,
        }
        if topology := Topology.parse(self._request.topology).of(nodes).as_text():
            params["topology"] = topology
        return params

    @cached_property
    def _model_size(self) -> str:
        recipe = self._recipe("training")
        catalog = self._catalog
        for size in _MODEL_SIZES[:-1] if catalog.hardware.memory_gb else ():
            dtypes = [item.dtype for item in catalog.supported_scales(recipe) if item.size == size]
            if dtypes and recipe.schema.kind.fits(
                recipe.schema.spec(
                    size, dtypes[0], self._per_node, catalog.gpu_type, {}, catalog.hardware
                )
            ):
                return size
        return _MODEL_SIZES[-1]

    def _recipe(self, stage: Stage) -> Recipe:
        return self._catalog.recipes[_WORKLOADS[stage]]

    def _check_overrides(self) -> None:
        recipes = [self._recipe(stage) for stage in STAGES[self._request.level]]
        known = {*RESOURCE_NAMES, *(name for recipe in recipes for name in recipe.schema.params)}
        known.difference_update(_OWN_PARAMS)
        for name in self._request.overrides.keys() - known:
            raise UserError(
                f"--set: no stage of this level takes '{name}'.{suggest(name, sorted(known))} "
                "docs/acceptance.md lists their parameters."
            )


def cluster_for_stages(cluster: Cluster, warn: Warn) -> Cluster:
    """Return the cluster with an explicit node size, and without an outside recipe's settings."""
    config = cluster.config
    settings = dict(config.workloads.config)
    if not Catalog(cluster, warn).recipes[_TRAINER].bundled:
        settings.pop(_TRAINER, None)
    changes = {
        "gpus_per_node": _devices_per_node(cluster),
        "workloads": config.workloads.model_copy(update={"config": settings}),
    }
    return replace(cluster, config=config.model_copy(update=changes))


def _devices_per_node(cluster: Cluster) -> int:
    """Return the devices to test on a node. A CPU machine gets two, so that each has a peer."""
    config = cluster.config
    if config.gpu_type != CPU and not config.hardware.is_gpu:
        raise UserError(f"accept tests GPUs and CPUs, not {config.gpu_type}. Use `submit`.")
    if size := node_size.for_native_jobs(cluster) or config.gpus_per_node:
        return size
    if config.gpu_type != CPU:
        raise UserError(f"Set gpus_per_node in {cluster.path}, so that every GPU is tested.")
    return min(os.cpu_count() or 1, 2) if config.traits.single_machine else 1
