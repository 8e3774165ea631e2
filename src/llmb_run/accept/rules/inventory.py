"""What differs from the majority: equipment, software, and the answer to the same matmul."""

from collections import Counter
from collections.abc import Sequence

from llmb_run.accept.model import Conclusions
from llmb_run.contract.records.measurement import Part
from llmb_run.contract.records.observations import (
    ANSWER,
    DEVICE_NAME,
    INVENTORY,
    NVML,
    PORTS,
    UNREAD,
    UUID,
    Note,
)
from llmb_run.topology.hostlist import some_nodes

# Having less of one of these than most is a fault of this part. Any other difference is a warning.
_AMOUNTS: dict[str, tuple[Part, str]] = {
    "devices": ("device", "Find the missing GPU with nvidia-smi and lspci, and reseat it."),
    "NVLinks up": ("device", "Reset the GPU, and have it replaced if the link stays down."),
    "PCIe lanes": ("device", "Reseat the GPU and its riser."),
    "PCIe generation": ("device", "Reseat the GPU, and check the slot's BIOS setting."),
    "ports up": ("link", "Check the port's cable and its switch port."),
    "total port rate (Gb/s)": ("link", "Reseat or replace the slow port's cable."),
}
_NEVER_ALIKE = (UUID, PORTS)


def judge_inventory(notes: Sequence[Note], found: Conclusions) -> dict[str, str]:
    """Flag what differs from the majority, and give what the majority has."""
    # Of the notes on one place, the last counts.
    latest = {(note.node, note.device): note for note in notes if note.topic == INVENTORY}
    holders: dict[str, dict[str, list[Note]]] = {}
    for note in latest.values():
        for name, value in note.facts.items():
            if name not in _NEVER_ALIKE:
                holders.setdefault(name, {}).setdefault(value, []).append(note)
    majority = {}
    for name, by_value in holders.items():
        usual = max(by_value, key=lambda value: (len(by_value[value]), _amount(name, value), value))
        majority[name] = usual
        for value, group in by_value.items():
            if _amount(name, value) < _amount(name, usual):
                for note in group:
                    _flag_shortfall(note, name, usual, found)
            elif value != usual:
                nodes = list(dict.fromkeys(note.node for note in group))
                message = f"{some_nodes(nodes)}: {name} is {value}, where others have {usual}."
                action = "Bring them in line, unless they are meant to differ."
                found.flag("warn", "host", nodes, INVENTORY, message, action)
    return majority


def judge_answers(notes: Sequence[Note], found: Conclusions) -> None:
    """The same device with the same libraries gives the same product, to the last bit."""
    by_method: dict[str | None, dict[str | None, list[Note]]] = {}
    for note in notes:
        if note.topic == ANSWER:
            by_digest = by_method.setdefault(note.facts.get("method"), {})
            by_digest.setdefault(note.facts.get("digest"), []).append(note)
    for by_digest in by_method.values():
        places = [{(note.node, note.device) for note in group} for group in by_digest.values()]
        places.sort(key=len, reverse=True)
        if len(places) > 1 and len(places[0]) == len(places[1]):
            nodes = some_nodes(node for group in places for node, _ in group)
            found.failed_stages.add("nodes")
            found.obstacles.append(
                f"The devices of {nodes} disagree on a matmul's answer, and none has a majority. "
                "Test them with more nodes."
            )
            continue
        for node, device in sorted(set().union(*places[1:]), key=str):
            found.flag(
                "fail",
                "device",
                [node],
                "matmul_answer",
                f"{node} {device}: its answer to a matmul differs from {len(places[0])} others'.",
                "It corrupts results silently. Have it replaced.",
            )


def list_unread(notes: Sequence[Note], found: Conclusions) -> None:
    """Say what could not be read, once for all nodes that had the same reason."""
    nodes_of: dict[tuple[str, str], set[str]] = {}
    for note in notes:
        if note.topic == UNREAD:
            for item in note.facts.items():
                nodes_of.setdefault(item, set()).add(note.node)
    for (subject, reason), nodes in nodes_of.items():
        text = f"{subject} ({reason.rstrip('.')})"
        if subject == NVML:
            found.untested |= dict.fromkeys(nodes, f"not read: {text}")
        else:
            found.remarks.append(f"Not read on {some_nodes(nodes)}: {text}.")


def device_names(notes: Sequence[Note]) -> dict[str, str]:
    """By node, the kind of device that most of its devices are."""
    latest = {(note.node, note.device): note for note in notes if note.topic == INVENTORY}
    names: dict[str, Counter[str]] = {}
    for note in latest.values():
        if DEVICE_NAME in note.facts:
            names.setdefault(note.node, Counter())[note.facts[DEVICE_NAME]] += 1
    return {node: counts.most_common(1)[0][0] for node, counts in names.items()}


def gpu_ids(notes: Sequence[Note]) -> dict[str, dict[str, str]]:
    """By node and device, the UUID that a replacement is ordered by."""
    ids: dict[str, dict[str, str]] = {}
    for note in notes:
        if note.topic == INVENTORY and note.device and UUID in note.facts:
            ids.setdefault(note.node, {})[note.device] = note.facts[UUID]
    return ids


def _amount(name: str, value: str) -> int:
    return int(value) if name in _AMOUNTS and value.isdecimal() else 0


def _flag_shortfall(note: Note, name: str, usual: str, found: Conclusions) -> None:
    part, action = _AMOUNTS[name]
    place = f"{note.node} {note.device or ''}".strip()
    message = f"{place}: {name} is {note.facts[name]}, where others have {usual}."
    if part == "link":
        message += f" Its ports: {note.facts.get(PORTS) or 'none'}."
    measured = _amount(name, note.facts[name])
    found.flag(
        "fail",
        part,
        [note.node],
        INVENTORY,
        message,
        action,
        measured=measured,
        expected=int(usual),
    )
