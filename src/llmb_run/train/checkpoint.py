"""Saving and restoring checkpoints, and collecting the trained weights.

A checkpoint is valid only once it has its final name. Only then is the previous one removed.
"""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, read_json, write_json
from llmb_run.contract.model.config_file import HASH_PARAM
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.session import Session

SCHEMA_VERSION = 1
_PROGRESS_FILE = "progress.json"
# Frozen weights are reloaded from the base model. Four-bit ones could not be restored anyway.
_TRAINED_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


class Checkpoints:
    """Saves and restores a run's latest checkpoint. Every rank must make each call."""

    def __init__(self, session: Session, parallel: ParallelModel, optimizer: Optimizer) -> None:
        self._session = session
        self._parallel = parallel
        self._optimizer = optimizer
        self._world = session.world
        self._folder = session.run_dir / "checkpoints"
        if parallel.params.saves_shards:
            _ = self._world.checkpoint_group  # if it cannot connect, fail before any training

    def save(self, step: int) -> None:
        """Write the trained weights and the optimizer's state after this step."""
        self._session.expect_setup(f"saving step {step}")
        began = time.perf_counter()
        draft = self._folder / "incomplete"
        self._world.on_rank0(lambda: shutil.rmtree(draft, ignore_errors=True))
        try:
            state, _ = self._state()
            dcp.save(state, checkpoint_id=draft, process_group=self._world.checkpoint_group)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UserError(
                f"Cannot write {draft}: {cause.__context__ or cause}. Any earlier checkpoint is "
                "intact."
            ) from None
        self._world.on_rank0(lambda: self._commit(draft, step))
        size = self._world.on_rank0(lambda: _size(self._folder / f"step-{step}"))
        seconds = max(self._world.all_gather_scalar(time.perf_counter() - began))
        self._session.record(
            "checkpoint", step=step, bytes=size, save_s=seconds, stall_s=seconds, background=False
        )

    def restore(self) -> int:
        """Load the latest checkpoint, if there is one. Returns the number of steps done."""
        latest = self._world.on_rank0(self._latest)
        if latest is None or self._session.compiling_only:
            return 0
        began = time.perf_counter()
        progress = read_json(latest / _PROGRESS_FILE, SCHEMA_VERSION)
        for name, value in self._run_identity().items():
            if (stored := progress.get(name)) != value:
                raise UserError(
                    f"{latest} was written with {name} {stored}, and this run has {value}. "
                    "Use the same value, or use another output directory."
                )
        state, groups = self._state()
        try:
            dcp.load(state, checkpoint_id=latest, process_group=self._world.checkpoint_group)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UserError(f"Cannot load {latest}: {cause!r}. Remove it to start again.") from None
        self._load_state(state, groups)
        self._optimizer.scaler.load_state_dict(progress["scaler"])
        seconds = max(self._world.all_gather_scalar(time.perf_counter() - began))
        self._session.record("restore", step=progress["step"], bytes=_size(latest), load_s=seconds)
        self._session.say(f"Continuing after step {progress['step']}, from {latest}.")
        return int(progress["step"])

    def _run_identity(self) -> Json:
        """Return the settings that must not change on a restart.

        Together with the step, they determine the learning rate, dropout masks and data.
        """
        spec = self._session.spec
        params = self._parallel.params
        return {
            "workload": f"{spec.workload}_{spec.model_size}",
            "seed": params.seed,
            "dataset": params.dataset,
            "global_batch": params.batch_size
            * params.grad_accum
            * self._parallel.layout.data_ranks,
            HASH_PARAM: spec.params.get(HASH_PARAM),
        }

    def _latest(self) -> Path | None:
        folders = self._folder.glob("step-*")
        return max(folders, key=lambda path: int(path.name.removeprefix("step-")), default=None)

    def _commit(self, draft: Path, step: int) -> None:
        scaler = self._optimizer.scaler.state_dict()
        progress = {"schema_version": SCHEMA_VERSION, "step": step, "scaler": scaler}
        write_json(draft / _PROGRESS_FILE, progress | self._run_identity(), durable=True)
        older = list(self._folder.glob("step-*"))
        draft.rename(self._folder / f"step-{step}")
        descriptor = os.open(self._folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
        for folder in older:
            shutil.rmtree(folder)

    def _state(self) -> tuple[dict[str, Any], Any]:
        """Return the state to store, and the optimizer's parameter groups, which are not stored.

        The groups follow from the run's parameters, and differ between the ranks of a pipeline.
        """
        parallel = self._parallel
        optimizer: Any
        model, optimizer = get_state_dict(
            parallel.model, self._optimizer.adamw, options=_TRAINED_ONLY
        )
        weights = parallel.to_checkpoint(_without_extra_state(model))
        moments = {
            name: parallel.to_checkpoint(values, name)
            for name, values in optimizer["state"].items()
        }
        return {"model": weights, "optimizer": {"state": moments}}, optimizer["param_groups"]

    def _load_state(self, state: dict[str, Any], groups: Any) -> None:
        parallel = self._parallel
        stored = state["optimizer"]["state"]
        moments = {name: parallel.from_checkpoint(values) for name, values in stored.items()}
        set_state_dict(
            parallel.model,
            self._optimizer.adamw,
            model_state_dict=parallel.from_checkpoint(state["model"]),
            optim_state_dict={"state": moments, "param_groups": groups},
            options=_TRAINED_ONLY,
        )


def save_sharded(parallel: ParallelModel, folder: Path) -> None:
    """Save only the weights. Each rank writes its own shards."""
    weights = parallel.to_checkpoint(_without_extra_state(get_model_state_dict(parallel.model)))
    dcp.save(
        {"model": weights}, checkpoint_id=folder, process_group=parallel.world.checkpoint_group
    )


def gather_trained(parallel: ParallelModel) -> dict[str, Any]:
    """Gather the trained weights, unsharded, into rank 0's host memory."""
    model = parallel.model
    world = parallel.world
    if parallel.has_flat_shards:
        # Before torch 2.16, moving flat weights from the host to the host crashes.
        options = StateDictOptions(full_state_dict=True, cpu_offload=world.device.type != "cpu")
        return _without_extra_state(get_model_state_dict(model, options=options))
    if isinstance(model, DDP):
        model = model.module
    trained = {}
    # One at a time, so that the device never holds more than one unsharded.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            whole = parameter.detach()
            if isinstance(whole, DTensor):
                whole = whole.full_tensor()
            if world.rank == 0:
                trained[name.replace("_fsdp_wrapped_module.", "")] = whole.cpu()
    return trained


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _without_extra_state(state: dict[str, Any]) -> dict[str, Any]:
    # Transformer Engine adds an entry to each layer, which our stateless recipe leaves empty.
    return {name: value for name, value in state.items() if not name.endswith("_extra_state")}
