"""A workload's view of one attempt at a job: its spec, its ranks and its record."""

import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from llmb_run.contract.errors import UserError
from llmb_run.contract.model.flops import CONVENTION
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.records import host
from llmb_run.contract.records.event_types import EndEvent, RankInfo
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.host import hide_secrets_in_output, with_secret_params
from llmb_run.contract.records.measurement import Finding, Measurement, Note, Reporter
from llmb_run.contract.records.result_block import result_block
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.records.summary import write_result
from llmb_run.contract.secrets.masking import is_ordinary, scrubbed, secret_values
from llmb_run.topology.hostlist import compress
from llmb_run.train.device import (
    device_memory_gb,
    device_name,
    gpu_id,
    peak_memory_gb,
    usable_cores,
    uses_tf32,
)
from llmb_run.train.monitoring import provenance
from llmb_run.train.monitoring.watchdog import Watchdog
from llmb_run.train.world import World


class Session(Reporter):
    """One rank's session in a job. Rank 0 writes the record for all ranks."""

    def __init__(self, spec: JobSpec, run_dir: Path, world: World) -> None:
        super().__init__(host.node_name(), spec.secrets)
        hide_secrets_in_output(spec)
        self.spec = with_secret_params(spec)
        self.run_dir = run_dir
        self.world = world
        self.stand_ins = list(spec.stand_ins)
        # Neuron's compile-only pass computes nothing, so it is not recorded.
        self.compiling_only = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1"
        self._keeps_record = world.rank == 0 and not self.compiling_only
        self._events = EventWriter(run_dir, echo="LLMB_ECHO_EVENTS" in os.environ)
        self._secrets = [
            value for value in secret_values(os.environ, spec.secrets) if not is_ordinary(value)
        ]
        self._has_started = False
        self._has_completed = False
        # This rank's reports that have not been stored yet.
        self._reported: list[Measurement | Finding | Note] = []
        run_dir.mkdir(parents=True, exist_ok=True)
        self.ranks = world.broadcast(world.gather(self._describe_rank()))
        self.watchdog = Watchdog(world, self.ranks, self.fail, run_dir)
        self.expect_setup("setting up")

    def check_ranks(self) -> None:
        """Raise UserError if the ranks' settings differ, or the ranks do not match the plan."""
        digests = self.world.gather(self.spec.digest())
        differing = self.world.broadcast(
            [rank for rank, digest in enumerate(digests) if digest != digests[0]]
        )
        if differing:
            raise UserError(
                f"Rank {differing[0]} has different settings from rank 0. Give every rank the same "
                "flags and variables (mpirun needs -x NAME for each)."
            )
        if self.world.size != self.spec.scale:
            raise UserError(f"The world size is {self.world.size}; expected {self.spec.scale}.")
        if self.world.device.type == "cuda":
            self._check_gpus()

    def expect_setup(self, activity: str) -> None:
        """Give the next activity the long time limit of loading, saving and evaluating."""
        self.watchdog.expect(activity, RankParams.of(self.spec.params).setup_timeout_s)

    def say(self, text: str) -> None:
        """Print a line to the log, from rank 0 only."""
        if self.world.rank == 0:
            print(text, flush=True)

    def record(self, event: str, **fields: Any) -> None:
        """Append an event, from rank 0 only."""
        if self._keeps_record:
            self._events.append(event, **self._masked_fields(fields))

    def start(self, first_step: int, max_steps: int, peak_dtype: str, **fields: Any) -> None:
        """Record the start of an attempt. Optional for a workload that has no steps."""
        spec = self.spec
        name = device_name(self.world.device, spec.gpu_type)
        if peak_dtype == "fp32" and uses_tf32(self.world.device):
            # TF32 is several times as fast, so it has its own peak and is compared only with TF32.
            peak_dtype = "tf32"
            self.stand_ins.append("TF32 matmuls in place of fp32")
        self._has_started = True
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
            environment=host.environment(spec),
            stand_ins=self.stand_ins,
            launched_at=host.launched_at(),
            process_started_at=host.process_started_at(),
            **fields,
        )

    def store_reports(self) -> None:
        """Store what the ranks have reported so far, so that it survives a failure.

        Every rank must call it.
        """
        reported_by_rank = self.world.gather(self._reported)
        self._reported = []
        if self._keeps_record:
            for item in chain.from_iterable(reported_by_rank):
                self._events.report(item)

    def complete(self, **fields: Any) -> bool:
        """Collect the ranks' reports and write the result. Return whether it is valid.

        Every rank must call it.
        """
        if not self._has_started:
            self.start(first_step=1, max_steps=0, peak_dtype=self.spec.dtype)
        if unknown := sorted(fields.keys() - EndEvent.__annotations__):
            self.say(
                f"WARNING: The result has no field {', '.join(unknown)}. Report it with "
                "session.measure."
            )
        self._has_completed = True
        self.store_reports()
        self.record("end", status="completed", **fields)
        return self.world.on_rank0(self._write_result)

    def stop(self, status: str, reason: str) -> None:
        """Record that the attempt ended early, and write its result, which is invalid."""
        when = {} if self._has_started else {"before_start": True}
        self.record("end", status=status, reason=self.without_secrets(reason), **when)
        self._write_result()

    def fail(self, reason: str) -> None:
        """Print an error, and record it as the reason why the attempt ended."""
        reason = self.without_secrets(reason)
        print(f"ERROR: {reason}", file=sys.stderr, flush=True)
        try:
            self.stop("failed", reason)
        except OSError as error:
            print(f"ERROR: The failure cannot be recorded: {error}", file=sys.stderr, flush=True)

    def peak_memory_gb(self) -> float | None:
        """Return the highest peak memory of any rank. Every rank must call it."""
        peak_gb = peak_memory_gb(self.world.device, self.spec.gpu_type)
        return None if peak_gb is None else max(self.world.all_gather_scalar(peak_gb))

    def _keep(self, item: Measurement | Finding | Note) -> None:
        if self._has_completed:
            raise UserError("Call session.measure and session.flag before session.complete.")
        self._reported.append(item)

    def _masked_fields(self, value: Any) -> Any:
        """Return an event's fields with secrets masked in their strings."""
        if isinstance(value, str):
            return scrubbed(value, self._secrets)
        if isinstance(value, dict):
            return {name: self._masked_fields(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked_fields(item) for item in value]
        return value

    def _check_gpus(self) -> None:
        owners: dict[tuple[str, str | None], int] = {}
        for rank in self.ranks:
            first = owners.setdefault((rank["host"], rank["gpu"]), rank["rank"])
            if rank["gpu"] and first != rank["rank"]:
                raise UserError(
                    f"Ranks {first} and {rank['rank']} share a GPU on {rank['host']}. Check the "
                    "GPU request and the binding of GPUs to tasks."
                )
        planned_gb = self.spec.device_memory_gb or 0
        real_gb = device_memory_gb(self.world.device, self.spec.gpu_type)
        if real_gb < 0.9 * planned_gb:
            self.say(
                f"WARNING: The job is planned for {planned_gb:g} GB, but the GPU has {real_gb:g}. "
                f"Set `device_memory_gb: {real_gb:g}` in cluster_config.yaml."
            )

    def _write_result(self) -> bool:
        if not self._keeps_record:
            return True
        result = write_result(self.run_dir)
        title = f"{self.spec.workload}_{self.spec.model_size} {self.spec.dtype}"
        self.say(result_block(title, result, self.spec.params))
        return result.valid

    def _describe_rank(self) -> RankInfo:
        return {
            "rank": self.world.rank,
            "host": self.node,
            "pid": os.getpid(),
            "device": str(self.world.device),
            "gpu": gpu_id(self.world.device),
            "cpus": compress(map(str, usable_cores())).strip("[]"),  # such as `0-3,8`
            "threads": torch.get_num_threads(),
        }
