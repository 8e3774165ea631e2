"""Finds parts that differ from the majority in hardware, software or the result of a matmul."""

from collections import Counter
from collections.abc import Iterable, Sequence

from llmb_run.accept.model import Conclusions
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import (
    ANSWER,
    DEVICE_NAME,
    INVENTORY,
    NVML,
    PORTS,
    UNREAD,
    UUID,
    Note,
    Part,
)
from llmb_run.topology.hostlist import some_nodes

# A part that has less of one of these than the majority is faulty. Other differences are warnings.
_AMOUNTS: dict[str, tuple[Part, str]] = {
    "devices": ("device", "Find the missing GPU with nvidia-smi and lspci, and reseat it."),
    "NVLinks up": ("device", "Reset the GPU, and have it replaced if the link stays down."),
    "PCIe lanes": ("device", "Reseat the GPU and its riser."),
    "PCIe generation": ("device", "Reseat the GPU, and check the slot's BIOS setting."),
    "ports up": ("link", "Check the port's cable and its switch port."),
    "total port rate (Gb/s)": ("link", "Reseat or replace the slow port's cable."),
}
_UNIQUE_FACTS = (UUID, PORTS)


def judge_inventory(notes: Sequence[Note], found: Conclusions) -> dict[str, str]:
    """Flag what differs from the majority, and return the majority's values."""
    holders: dict[str, dict[str, list[Note]]] = {}
    for note in _latest_inventory(notes):
        for name, value in note.facts.items():
            if name not in _UNIQUE_FACTS:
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
                message = f"{some_nodes(nodes)}: {name} is {value}, but the others have {usual}."
                action = "Make them match, unless they are meant to differ."
                found.flag("warn", "host", nodes, INVENTORY, message, action)
    return majority


def judge_answers(notes: Sequence[Note], found: Conclusions) -> None:
    """Flag wrong matmul results. Identical devices and libraries must agree to the last bit."""
    answers = [note for note in notes if note.topic == ANSWER]
    for comparable in grouped(answers, lambda note: note.facts.get("method")):
        by_digest = grouped(comparable, lambda note: note.facts.get("digest"))
        places = [{(note.node, note.device) for note in group} for group in by_digest]
        places.sort(key=len, reverse=True)
        if len(places) > 1 and len(places[0]) == len(places[1]):
            nodes = some_nodes(node for group in places for node, _ in group)
            found.failed_stages.add("nodes")
            found.obstacles.append(
                f"The devices of {nodes} disagree on the result of a matmul, with no majority. "
                "Test them with more nodes."
            )
            continue
        for node, device in sorted(set().union(*places[1:]), key=str):
            others = f"that of {len(places[0])} other devices"
            message = f"{node} {device}: its matmul result differs from {others}."
            action = "It silently corrupts results. Have it replaced."
            found.flag("fail", "device", [node], "matmul_answer", message, action)


def list_unread(notes: Sequence[Note], found: Conclusions) -> None:
    """Report what could not be read, with one line for all nodes that have the same reason."""
    nodes_of: dict[tuple[str, str], set[str]] = {}
    for note in notes:
        if note.topic == UNREAD:
            for item in note.facts.items():
                nodes_of.setdefault(item, set()).add(note.node)
    for (subject, reason), nodes in nodes_of.items():
        text = f"{subject} ({reason.rstrip('.')})"
        if subject == NVML:
            found.untested |= dict.fromkeys(nodes, f"could not read {text}")
        else:
            found.remarks.append(f"Could not read {text} on {some_nodes(nodes)}.")


def device_names(notes: Sequence[Note]) -> dict[str, str]:
    """Return the most common device name on each node."""
    names: dict[str, Counter[str]] = {}
    for note in _latest_inventory(notes):
        if DEVICE_NAME in note.facts:
            names.setdefault(note.node, Counter())[note.facts[DEVICE_NAME]] += 1
    return {node: counts.most_common(1)[0][0] for node, counts in names.items()}


def gpu_ids(notes: Sequence[Note]) -> dict[str, dict[str, str]]:
    """Return each GPU's UUID, by node and device. A vendor needs it to replace the GPU."""
    ids: dict[str, dict[str, str]] = {}
    for note in notes:
        if note.topic == INVENTORY and note.device and UUID in note.facts:
            ids.setdefault(note.node, {})[note.device] = note.facts[UUID]
    return ids


def _latest_inventory(notes: Sequence[Note]) -> Iterable[Note]:
    return {(note.node, note.device): note for note in notes if note.topic == INVENTORY}.values()


def _amount(name: str, value: str) -> int:
    return int(value) if name in _AMOUNTS and value.isdecimal() else 0


def _flag_shortfall(note: Note, name: str, usual: str, found: Conclusions) -> None:
    part, action = _AMOUNTS[name]
    place = f"{note.node} {note.device or ''}".strip()
    message = f"{place}: {name} is {note.facts[name]}, but the others have {usual}."
    if part == "link":
        message += f" Its ports: {note.facts.get(PORTS) or 'none'}."
    measured = _amount(name, note.facts[name])
    found.flag("fail", part, [note.node], INVENTORY, message, action, measured, int(usual))
