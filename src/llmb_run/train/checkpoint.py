"""What a checkpoint holds, saving and restoring it, and collecting the trained weights."""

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
from llmb_run.contract.files import Json, read_json
from llmb_run.contract.model.config_file import HASH_PARAM
from llmb_run.train.checkpoint_files import (
    PROGRESS_FILE,
    CheckpointFolder,
    ParallelReader,
    reading_ahead,
    size_of,
    syncing_writer,
)
from llmb_run.train.checkpoint_saver import Saver
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.session import Session

SCHEMA_VERSION = 1
# Frozen weights are reloaded from the base model. Four-bit ones could not be restored anyway.
_TRAINED_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


class Checkpoints:
    """Saves and restores a run's latest checkpoint. Every rank must make each call."""

    def __init__(self, session: Session, parallel: ParallelModel, optimizer: Optimizer) -> None:
        self._session = session
        self._parallel = parallel
        self._optimizer = optimizer
        self._world = session.world
        self._folder = CheckpointFolder(session.run_dir)
        self.saver = Saver(session, self._folder)
        if parallel.params.saves_shards:
            _ = self._world.checkpoint_group  # if it cannot connect, fail before any training

    def prepare(self, step: int) -> None:
        """After the first step, allocate the host memory for saves in the background.

        A lack of it then shows at once, and the first save stalls no longer than the others.
        """
        params = self._parallel.params
        if not (params.checkpoint_background and params.checkpoint_interval):
            return
        self._session.expect_setup("allocating memory for saves")
        # If fp16 skipped the step, asking for the optimizer's state would change it.
        if any(self._world.all_gather_scalar(bool(self._optimizer.adamw.state))):
            self.saver.prepare(self._state()[0], step)

    def save(self, step: int, must_wait: bool) -> None:
        """Save the trained weights and the optimizer's state after this step.

        With `must_wait`, or without `checkpoint_background`, it is whole when this returns.
        """
        self.saver.wait()
        self._session.expect_setup(f"saving step {step}")
        began = time.perf_counter()
        scaler = self._optimizer.scaler.state_dict()
        progress = {"schema_version": SCHEMA_VERSION, "step": step, "scaler": scaler}
        in_background = self._parallel.params.checkpoint_background and not must_wait
        self.saver.save(
            step, self._state()[0], progress | self._run_identity(), began, in_background
        )

    def restore(self) -> int:
        """Load the latest checkpoint, if there is one. Returns the number of steps done."""
        self._world.on_rank0(self._folder.remove_incomplete)  # as a kill leaves them
        latest = self._world.on_rank0(self._folder.latest)
        if latest is None or self._session.compiling_only:
            return 0
        began = time.perf_counter()
        progress = read_json(latest / PROGRESS_FILE, SCHEMA_VERSION)
        for name, value in self._run_identity().items():
            if (stored := progress.get(name)) != value:
                raise UserError(
                    f"{latest} was written with {name} {stored}, and this run has {value}. "
                    "Use the same value, or use another output directory."
                )
        with reading_ahead(latest, self._world.rank):
            state, groups = self._state()
        reader = ParallelReader(latest, self._world.device)
        try:
            dcp.load(state, storage_reader=reader, process_group=self._world.checkpoint_group)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UserError(f"Cannot load {latest}: {cause!r}. Remove it to start again.") from None
        self._load_state(state, groups)
        self._optimizer.scaler.load_state_dict(progress["scaler"])
        seconds = max(self._world.all_gather_scalar(time.perf_counter() - began))
        size = self._world.on_rank0(lambda: size_of(latest))
        self._session.record("restore", step=progress["step"], bytes=size, load_s=seconds)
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
    group = parallel.world.checkpoint_group
    dcp.save({"model": weights}, storage_writer=syncing_writer(folder), process_group=group)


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


def _without_extra_state(state: dict[str, Any]) -> dict[str, Any]:
    # Transformer Engine adds an entry to each layer, which our stateless recipe leaves empty.
    return {name: value for name, value in state.items() if not name.endswith("_extra_state")}
