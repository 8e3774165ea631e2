"""One attempt at a job, as a workload sees it: its spec, its ranks and its record."""

import os
import socket
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from llmb_run.contract.errors import UserError
from llmb_run.contract.events import EventWriter
from llmb_run.contract.files import Json
from llmb_run.contract.flops import CONVENTION
from llmb_run.contract.hardware import nominal_memory_gb
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.result_block import result_block
from llmb_run.contract.secrets import scrubbed, secret_values
from llmb_run.contract.spec import JobSpec
from llmb_run.contract.summary import write_result
from llmb_run.train.device import (
    device_name,
    gpu_id,
    peak_memory_gb,
    total_memory_gib,
    usable_cores,
    uses_tf32,
)
from llmb_run.train.monitoring import provenance
from llmb_run.train.monitoring.watchdog import Watchdog
from llmb_run.train.world import World


class Session:
    def __init__(self, spec: JobSpec, run_dir: Path, world: World) -> None:
        self.spec, self.run_dir, self.world = spec, run_dir, world
        self.stand_ins = list(spec.stand_ins)
        # A compiler's dry run computes nothing, so nothing of it is kept.
        self.compiling_only = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1"
        self._records = world.rank == 0 and not self.compiling_only
        self._events = EventWriter(run_dir, echo="LLMB_ECHO_EVENTS" in os.environ)
        run_dir.mkdir(parents=True, exist_ok=True)
        self.ranks = world.broadcast(world.gather(self._describe_rank()))
        self.watchdog = Watchdog(world, self.ranks, self.fail, run_dir)
        self.expect_setup("setting up")

    def check_ranks(self) -> None:
        digests = self.world.gather(self.spec.digest())
        others = self.world.broadcast(
            [n for n, digest in enumerate(digests) if digest != digests[0]]
        )
        if others:
            raise UserError(
                f"Rank {others[0]} has other settings than rank 0. Give every rank the same flags "
                "and variables (mpirun needs -x NAME for each)."
            )
        if self.world.size != self.spec.scale:
            raise UserError(f"The world size is {self.world.size}, not {self.spec.scale}.")
        if self.world.device.type == "cuda":
            self._check_gpus()

    def expect_setup(self, activity: str) -> None:
        self.watchdog.expect(activity, RankParams.of(self.spec.params).setup_timeout_s)

    def say(self, text: str) -> None:
        if self.world.rank == 0:
            print(text, flush=True)

    def record(self, event: str, **fields: Any) -> None:
        if self._records:
            self._events.append(event, **fields)

    def start(self, first_step: int, max_steps: int, peak_dtype: str, **fields: Any) -> None:
        spec, name = self.spec, device_name(self.world.device, self.spec.gpu_type)
        if peak_dtype == "fp32" and uses_tf32(self.world.device):
            # Several times as fast, so such runs get their own peak and compare only as such.
            peak_dtype = "tf32"
            self.stand_ins.append("TF32 matmuls in place of fp32")
        self.record(
            "start",
            ranks=self.ranks,
            first_step=first_step,
            max_steps=max_steps,
            planned_world_size=spec.scale,
            backend=self.world.backend,
            device_name=name,
            peak=provenance.peak(spec, name, peak_dtype),
            flops_convention=CONVENTION,
            versions=provenance.versions(self.world.device),
            environment=provenance.environment(spec),
            stand_ins=self.stand_ins,
            **fields,
        )

    def complete(self, **fields: Any) -> bool:
        """Whether the result is valid."""
        self.record("end", status="completed", **fields)
        return self.world.on_rank0(self._conclude)

    def stop(self, status: str, reason: str) -> None:
        self.record("end", status=status, reason=reason)
        self._conclude()

    def fail(self, reason: str) -> None:
        reason = scrubbed(reason, secret_values(os.environ, self.spec.secrets))
        print(f"ERROR: {reason}", file=sys.stderr, flush=True)
        try:
            self.stop("failed", reason)
        except OSError as error:
            print(f"ERROR: The failure cannot be recorded: {error}", file=sys.stderr, flush=True)

    def peak_memory_gb(self) -> float | None:
        """The highest of any rank."""
        own = peak_memory_gb(self.world.device, self.spec.gpu_type)
        return None if own is None else max(self.world.all_gather_scalar(own))

    def _check_gpus(self) -> None:
        owners: dict[tuple[str, str], int] = {}
        for rank in self.ranks:
            first = owners.setdefault((rank["host"], rank["gpu"]), rank["rank"])
            if rank["gpu"] and first != rank["rank"]:
                raise UserError(
                    f"Ranks {first} and {rank['rank']} share a GPU on {rank['host']}. Check the "
                    "GPU request and the binding of GPUs to tasks."
                )
        planned_gb = self.spec.device_memory_gb or 0
        real_gb = nominal_memory_gb(self.spec.gpu_type, total_memory_gib(self.world.device))
        if real_gb < 0.9 * planned_gb:
            self.say(
                f"WARNING: The job is planned for {planned_gb:g} GB, but the GPU has {real_gb:g}. "
                f"Set `device_memory_gb: {real_gb:g}` in cluster_config.yaml."
            )

    def _conclude(self) -> bool:
        if not self._records:
            return True
        result, spec = write_result(self.run_dir), self.spec
        title = f"{spec.workload}_{spec.model_size} {spec.dtype}"
        self.say(result_block(title, result, spec.params))
        return bool(result["valid"])

    def _describe_rank(self) -> Json:
        return {
            "rank": self.world.rank,
            "host": os.environ.get("LLMB_NODE_NAME")
            or os.environ.get("SLURMD_NODENAME")
            or socket.gethostname(),
            "pid": os.getpid(),
            "device": str(self.world.device),
            "gpu": gpu_id(self.world.device),
            "cpus": _ranges(usable_cores()),
            "threads": torch.get_num_threads(),
        }


def _ranges(cores: list[int]) -> str:
    runs = [
        [core for _, core in run] for _, run in groupby(enumerate(cores), lambda p: p[1] - p[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
