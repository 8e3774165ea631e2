"""What a job of `accept` records besides measurements and findings."""

from dataclasses import dataclass

# The topics of notes. Any other is the name of a check, whose conditions the note gives.
INVENTORY = "inventory"
ANSWER = "answer"
UNREAD = "unread"
# The names of facts that the rules look up.
DEVICE_NAME = "device"
UUID = "UUID"
PORTS = "ports"
NVML = "GPU health"
# A rail's share of the ports' rate.
LINE_RATE = "line rate (Gb/s)"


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
