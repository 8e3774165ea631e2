"""What a workload or a check reports besides its steps: measurements, findings and notes."""

import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, SupportsIndex, get_args

from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets.masking import is_ordinary, scrubbed, secret_values

# The topics of notes. Any other is the name of a check, whose conditions the note gives.
INVENTORY = "inventory"
ANSWER = "answer"
UNREAD = "unread"
WITNESS = "witness"
SETTINGS = "settings"
TRANSPORT = "transport"
# By port: the number of its rail, why it does not work, and its counts of faults.
RAILS = "rails"
PORTS_DOWN = "ports down"
PORT_COUNTERS = "port counters"
# The names of facts that the rules look up.
DEVICE_NAME = "device"
UUID = "UUID"
PORTS = "ports"
PORTS_UP = "ports up"
PORT_RATE = "total port rate (Gb/s)"
NVML = "GPU health"
ADDRESSES = "addresses"
PORT_GUIDS = "port GUIDs"
MTU = "MTU"
# The same for all GPUs that NVLink joins across nodes, as in an NVL72 rack.
NVLINK_DOMAIN = "NVLink domain"
PCI_ADDRESS = "PCI address"
# A rail's share of the ports' rate.
LINE_RATE = "line rate (Gb/s)"
RAIL_PORTS = "port"
# The least that PCIe carries between a GPU and its ports, and between it and the CPU. If the second
# path is hidden, the GPU's own link is given.
PCIE_RATE = "PCIe limit (GB/s)"
HOST_PATH = "PCIe path to the CPU (GB/s)"
GPU_LINK = "PCIe link (GB/s)"
# NCCL's choices, and whether a rail's hardware allows GPUDirect RDMA.
NETWORK = "NCCL network"
GPU_DIRECT = "GPUDirect"
GPU_DIRECT_PATH = "GPUDirect possible"
# The counters that rise when a port's link fails, and when its packets get no answer.
LINK_DROPS = ("link_downed", "link_error_recovery")
TIME_OUTS = ("local_ack_timeout_err", "unresponsive_remote_events", "pct_spt_timeouts")
Better = Literal["higher", "lower"]
Severity = Literal["fail", "warn"]
Part = Literal["device", "host", "link", "switch", "storage"]
FaultKind = Literal[
    "slow", "unsteady", "unreachable", "wrong_answer", "error", "mismatch", "setting"
]
Labels = dict[str, str | int]

# These say where a value was measured. Any other label, such as `bytes`, says what was measured.
PLACE_LABELS = ("node", "device", "peer")


@dataclass(frozen=True)
class Note:
    """Facts, as text, about a node, or about one of its devices or rails."""

    topic: str
    node: str
    device: str | None
    facts: dict[str, str]


@dataclass(frozen=True)
class Transfer:
    """What one node sent to another, on all rails at once."""

    round: int
    # 0 or 1, for the round's two directions. All transfers of a turn run at the same time.
    turn: int
    sender: str
    receiver: str
    # In GB/s, by rail.
    rates: list[float]
    # How long it was meant to take.
    seconds: float = 0
    # By rail: its worst half second, and a rate that a tenth of them reached.
    worst: list[float] = field(default_factory=list)
    best: list[float] = field(default_factory=list)
    # The rate of the worst rail, in equal intervals.
    course: list[float] = field(default_factory=list)

    @property
    def worst_rates(self) -> list[float]:
        return self.worst or self.rates

    @property
    def best_rates(self) -> list[float]:
        return self.best or self.rates

    @property
    def worst_rail(self) -> int:
        return self.worst_rates.index(min(self.worst_rates))


@dataclass(frozen=True)
class Probes:
    """What came of one node's attempts to reach others."""

    node: str
    # By peer that answered: the exchanges of full-size packets, and those that needed a resend.
    round_trips: dict[str, int]
    lost: dict[str, int]
    # The peers that answered only small packets, and those that did not answer at all.
    small_only: list[str]
    silent: list[str]


@dataclass(frozen=True)
class Measurement:
    """One value, with its unit and the direction in which it improves."""

    name: str
    value: float
    unit: str
    better: Better
    labels: Labels = field(default_factory=dict)
    # False for a value that is shown and stored, but that `compare` leaves alone.
    judged: bool = True

    @property
    def key(self) -> Hashable:
        """What repeats of the same measurement, in the same place, have in common."""
        return self.name, self.unit, self.better, frozenset(self.labels.items())


@dataclass(frozen=True)
class Finding:
    """A fault that a job found, and the part of the cluster that has it."""

    severity: Severity
    part: Part
    nodes: list[str]
    switch: str | None
    check: str
    measured: float | None
    expected: float | None
    unit: str | None
    message: str
    action: str | None
    kind: FaultKind = field(default="error", kw_only=True)

    @property
    def nodes_to_exclude(self) -> list[str]:
        """The nodes to leave out of later jobs. None for a switch or a file system."""
        if self.severity != "fail" or self.part in ("switch", "storage"):
            return []
        if self.part == "link" and len(self.nodes) == 2:
            return []  # the fault may be at either end, or between them
        return self.nodes

    def describe(self, job_id: str | None = None) -> str:
        """The message, the place and the figures as one line."""
        place = self.switch or ", ".join(self.nodes)
        details = [f"{self.check} on {place}" if place else self.check]
        if self.measured is not None:
            figures = f"{self.measured:.4g} {self.unit or ''}".strip()
            if self.expected is not None:
                figures += f", expected {self.expected:.4g}"
            details.append(figures)
        if job_id:
            details.append(f"job {job_id}")
        text = f"{self.message.rstrip('.')} ({'; '.join(details)}). {self.action or ''}"
        if self.severity == "fail":
            text = f"FAIL: {text}"
        return " ".join(text.split())


class Reporter(ABC):
    """The `measure`, `flag` and `note` of a session."""

    def __init__(self, node: str, secret_names: Sequence[str]) -> None:
        self.node = node
        self._secret_names = secret_names

    def without_secrets(self, text: str) -> str:
        """The text, with the values of the job's secret variables masked."""
        return scrubbed(text, secret_values(os.environ, self._secret_names))

    def measure(
        self,
        name: str,
        value: float,
        unit: str,
        better: Better,
        *,
        judged: bool = True,
        **labels: str | int | None,
    ) -> None:
        """Report a value of this node. With `node=None`, it is a value of the whole job."""
        _require_one_of(better, get_args(Better), f"Measurement {name}: `better`")
        number = float(value)
        if not math.isfinite(number):
            raise UserError(f"Measurement {name} is {number} on {self.node}. It must be finite.")
        kept: dict[str, str | int] = {}
        for label, label_value in {"node": self.node, **labels}.items():
            if isinstance(label_value, SupportsIndex):  # numpy's integers too
                kept[label] = operator.index(label_value)
            elif label_value is not None:
                kept[label] = self._as_label(label_value)
        self._keep(Measurement(self._as_label(name), number, str(unit), better, kept, bool(judged)))

    def flag(
        self,
        check: str,
        message: str,
        *,
        severity: Severity = "fail",
        part: Part = "host",
        kind: FaultKind = "error",
        nodes: str | Sequence[str] | None = None,
        switch: str | None = None,
        measured: float | None = None,
        expected: float | None = None,
        unit: str | None = None,
        action: str | None = None,
    ) -> None:
        """Report a fault, by default of this node. One of severity `fail` fails the gate."""
        _require_one_of(severity, get_args(Severity), f"Finding {check}: `severity`")
        _require_one_of(part, get_args(Part), f"Finding {check}: `part`")
        _require_one_of(kind, get_args(FaultKind), f"Finding {check}: `kind`")
        if nodes is None:
            nodes = self.node
        if isinstance(nodes, str):
            nodes = [nodes]
        finding = Finding(
            severity=severity,
            part=part,
            nodes=[str(node) for node in nodes],
            switch=None if switch is None else str(switch),
            check=str(check),
            measured=None if measured is None else float(measured),
            expected=None if expected is None else float(expected),
            unit=None if unit is None else str(unit),
            message=self.without_secrets(str(message)),
            action=None if action is None else self.without_secrets(str(action)),
            kind=kind,
        )
        self._keep(finding)

    def note(
        self, topic: str, facts: Mapping[str, object], device: str | None = None, node: str = ""
    ) -> None:
        """Record facts as text about a node, by default this one, for `accept` to read."""
        texts = {name: self.without_secrets(str(value)) for name, value in facts.items()}
        self._keep(Note(topic, node or self.node, device, texts))

    def _as_label(self, value: object) -> str:
        """A name or a label, masked. A plain word or number is kept."""
        return scrubbed(str(value), self._label_secrets)

    @cached_property
    def _label_secrets(self) -> list[str]:
        values = secret_values(os.environ, self._secret_names)
        return [value for value in values if not is_ordinary(value)]

    @abstractmethod
    def _keep(self, item: Measurement | Finding | Note) -> None:
        """Store the item in the run's events, now or later."""


def high_of(rates: Sequence[float]) -> float:
    """A rate that a tenth of these reached. The highest could be a buffer being emptied."""
    return sorted(rates)[int(0.9 * (len(rates) - 1))]


def title_of(name: str, labels: Labels) -> str:
    """What was measured, in words, such as `all_reduce_busbw 4 MiB`. The place is left out."""
    words = [name]
    for label, value in sorted(labels.items()):
        if label == "bytes" and isinstance(value, int):
            words.append(size_text(value))
        elif label not in PLACE_LABELS:
            words.append(f"{label}={value}")
    return " ".join(words)


def place_of(labels: Labels) -> str:
    """Where a value was measured, in words, such as `n1 cuda:0` or `n1 to n2`. May be empty."""
    words = [str(labels[label]) for label in ("node", "device") if label in labels]
    if "peer" in labels:
        words.append(f"to {labels['peer']}")
    return " ".join(words)


def size_text(size: int) -> str:
    """A number of bytes, in the largest unit that holds it exactly."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size and size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size} B"


def _require_one_of(value: object, choices: Sequence[str], subject: str) -> None:
    if value not in choices:
        raise UserError(f"{subject} must be {' or '.join(choices)}, not '{value}'.")
