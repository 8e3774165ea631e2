"""How each partition gets its machines: on demand, as Spot VMs, by Flex-start or reserved."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU

ON_DEMAND = "on demand"
SPOT = "Spot"
FLEX_START = "Flex-start"
RESERVED = "reserved"

_FLAGS = {SPOT: "--spot", FLEX_START: "--flex-start", RESERVED: "--reservation NAME"}
# The machine types that Google does not sell on demand, and the ways in which they are offered.
_ONLY = {
    "a3-ultragpu-8g": (SPOT, FLEX_START, RESERVED),
    **{f"a3-highgpu-{gpus}g": (SPOT, FLEX_START) for gpus in (1, 2, 4)},
}
_RESERVATION = re.compile(
    r"(projects/[a-z0-9-]+/reservations/)?[a-z0-9-]+"
    r"(/reservationBlocks/[a-z0-9-]+(/reservationSubBlocks/[a-z0-9-]+)?)?"
)


@dataclass(frozen=True)
class Capacity:
    """A partition's provisioning model, and its reservation if it has one."""

    model: str = ON_DEMAND
    reservation: str | None = None


def parse_capacity(
    machines: Mapping[str, str],
    zones: Sequence[str],
    spot: bool,
    flex_start: bool,
    reservations: Sequence[str],
) -> dict[str, Capacity]:
    """Return each partition's capacity. `machines` maps each partition to its machine type."""
    if spot and flex_start:
        raise UserError("Give --spot or --flex-start, not both.")
    # In a GPU cluster the CPU partition runs small jobs, which should not wait or be preempted.
    main_kinds = [kind for kind in machines if kind != CPU] or [CPU]
    if flex_start and main_kinds == [CPU]:
        raise UserError("--flex-start is for machines with GPUs. Use --spot, or add --gpus.")

    chosen = _reserved(reservations, list(machines), main_kinds)
    if spot or flex_start:
        model = SPOT if spot else FLEX_START
        others = [kind for kind in main_kinds if kind not in chosen]
        if not others:
            raise UserError(
                f"A partition cannot have both --reservation and {_FLAGS[model]}. Leave one out."
            )
        chosen |= dict.fromkeys(others, Capacity(model))
    capacities = {kind: chosen.get(kind, Capacity()) for kind in machines}

    for kind, capacity in capacities.items():
        _check_offered(machines[kind], capacity.model)
    if (reservations or flex_start) and len(zones) > 1:
        flag = "--reservation" if reservations else "--flex-start"
        which = "the reservation's zone" if reservations else "a zone that has the GPUs"
        raise UserError(f"{flag} needs a single zone. Set --zones to {which}.")
    return capacities


def _reserved(texts: Sequence[str], kinds: list[str], main_kinds: list[str]) -> dict[str, Capacity]:
    reserved: dict[str, Capacity] = {}
    for text in texts:
        kind, _, name = text.rpartition("=")
        if not _RESERVATION.fullmatch(name):
            raise UserError(
                "--reservation must be a name such as my-h100s, or projects/OWNER/reservations/NAME"
                f" for a shared one, not '{name}'."
            )
        if not kind and len(main_kinds) > 1:
            raise UserError(
                f"A reservation covers one machine type. Name its partition, as in --reservation "
                f"{main_kinds[0]}={name}, or list only one GPU type in --gpus."
            )
        kind = kind.lower() or main_kinds[0]
        if kind not in kinds:
            raise UserError(
                f"--reservation {text} names an unknown partition. The partitions are "
                f"{', '.join(kinds)}; add others with --gpus."
            )
        if kind in reserved:
            raise UserError(f"The {kind} partition can have only one --reservation.")
        reserved[kind] = Capacity(RESERVED, name)
    return reserved


def _check_offered(machine: str, model: str) -> None:
    offered = _ONLY.get(machine)
    if offered and model not in offered:
        how = "from a reservation" if model == RESERVED else model
        flags = " or ".join(_FLAGS[each] for each in offered)
        raise UserError(f"Google does not offer {machine} {how}. Use {flags}.")
