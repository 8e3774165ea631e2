"""The manual's tables of reference figures and peak rates. `scripts/docs-tables` writes them."""

import re

from llmb_run.accept.rules.references import _PUBLISHED
from llmb_run.contract.hardware import HARDWARE
from llmb_run.topology.criteria import CRITERIA, MATMUL, MEMORY, NODE_ALL_REDUCE

COLUMNS = (MATMUL, MEMORY, NODE_ALL_REDUCE)
# How a figure's method says that nobody has measured it on this GPU in our way.
INDIRECT = re.compile(r"assumed|'s figure|% of the")


def lines_of(heading, rows):
    return [" | ".join(cells) for cells in (heading, ["---"] * len(heading), *rows)]


def title_of(check):
    return f"{CRITERIA[check].title}, {CRITERIA[check].unit}"


def reference_figures():
    """A table of the main figures, a list of all others, and the numbered sources."""
    sources = []

    def cell(figure):
        if figure.source not in sources:
            sources.append(figure.source)
        text = f"{figure.value:.0f}"
        if figure.tolerance:
            text += f" ({figure.value * (1 - figure.tolerance):.0f})"
        if INDIRECT.search(figure.method):
            text = f"*{text}*"
        return f"{text}<sup>{sources.index(figure.source) + 1}</sup>"

    rows = [
        [f"`{gpu}`", *(cell(own[check][-1]) if check in own else "-" for check in COLUMNS)]
        for gpu, own in _PUBLISHED.items()
    ]
    others = {}
    for gpu, own in _PUBLISHED.items():
        for check, figures in own.items():
            for figure in figures[:-1] if check in COLUMNS else figures:
                title = title_of(check)
                if figure.labels.get("nvls") == "off":
                    title += ", without NVLink SHARP"
                elif figure is not figures[-1]:
                    title += f", at {figure.labels['bytes'] / 2**30:g} GiB"
                others.setdefault(title, []).append(f"`{gpu}` {cell(figure)}")
    linked = [f"[{name}](https://github.com/{name})" if "/" in name else name for name in sources]
    return "\n".join(
        [
            *lines_of(["GPU", *map(title_of, COLUMNS)], rows),
            "",
            *(f"- {title}: {', '.join(cells)}" for title, cells in others.items()),
            "",
            "Sources: "
            + ", ".join(f"<sup>{number}</sup>{name}" for number, name in enumerate(linked, 1))
            + ".",
        ]
    )


def peaks():
    def cell(*figures):
        return " or ".join(f"{figure:g}" for figure in figures if figure) or "-"

    rows = [
        [
            f"`{name}`",
            cell(device.peak_tflops.get("bf16") or device.peak_tflops["fp16"]),
            cell(device.peak_tflops.get("fp8")),
            cell(device.memory_gb, device.variant and device.variant.memory_gb),
        ]
        for name, device in HARDWARE.items()
    ]
    return "\n".join(lines_of(["`gpu_type`", "bf16 or fp16", "fp8", "Memory, GB"], rows))
