"""The HTML report's figures, as SVG."""

import io
import math
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from llmb_run.contract.events import read_events
from llmb_run.contract.files import Json
from llmb_run.results.report import family_key, grouped, label, per_device, rate_of
from llmb_run.runs.run import Run

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # users' text stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.ymargin": 0.12,
    "legend.frameon": False,
}
_MOST_LINES, _MOST_POINTS, _MOST_NODES, _MOST_RUNS = 10, 1000, 128, 16


def charts(report: Json, runs: Sequence[Run]) -> dict[str, str]:
    """By title. A figure with nothing to show is left out."""
    by_id = {run.record.id: run for run in runs}
    latest = [(entry, by_id[entry["run_ids"][-1]]) for entry in report["configurations"]]
    latest.sort(key=lambda pair: pair[1].record.submitted_at)
    drawings: dict[str, Callable[[Figure], bool]] = {
        "Scaling": lambda figure: _scaling(figure, report),
        "Step time and loss": lambda figure: _steps(figure, latest),
        "Speed of each node": lambda figure: _nodes(figure, runs),
        "All-reduce": lambda figure: _all_reduce(figure, latest),
    }
    drawn = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for title, draw in drawings.items():
            figure, text = Figure(figsize=(11, 3.6), layout="constrained"), io.StringIO()
            if draw(figure):
                figure.savefig(
                    text,
                    format="svg",
                    metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")),
                )
                drawn[title] = text.getvalue()[text.getvalue().index("<svg") :]
    return drawn


def _scaling(figure: Figure, report: Json) -> bool:
    usable = [entry for entry in report["configurations"] if entry["scaling_efficiency"]]
    families = sorted(grouped(usable, family_key), key=len, reverse=True)
    families = [family for family in families if len(family) > 1][:_MOST_LINES] or families[
        :_MOST_LINES
    ]
    speed, efficiency = figure.subplots(1, 2)
    for family in families:
        scales, name = (
            [entry["scale"] for entry in family],
            _name(family[0]).replace(f" x{family[0]['scale']}", ""),
        )
        shares = [entry["scaling_efficiency"] for entry in family]
        margins = [
            share * (rate["ci95"][1] / rate["mean"] - 1) if rate["ci95"] else 0
            for share, rate in zip(shares, (entry[rate_of(entry)] for entry in family), strict=True)
        ]
        gains = [per_device(entry) * entry["scale"] / per_device(family[0]) for entry in family]
        speed.plot(scales, gains, "o-", label=name)
        efficiency.errorbar(scales, shares, margins, fmt="o-", capsize=3)
    ticks = sorted({entry["scale"] for family in families for entry in family})
    speed.plot(ticks, ticks, ":", color="grey", label="linear")
    speed.set_yscale("log", base=2)
    speed.set_yticks(ticks, map(str, ticks))
    efficiency.axhline(1, linestyle=":", color="grey")
    efficiency.yaxis.set_major_formatter(PercentFormatter(1))
    efficiency.set_ylim(0, min(max(efficiency.get_ylim()[1], 1.1), 2))
    for axes, title in (
        (speed, "Throughput, in devices' worth"),
        (efficiency, "Efficiency, with its 95% interval"),
    ):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(title=title, xlabel="devices")
    figure.legend(loc="outside lower center", ncols=3)
    return bool(families)


def _steps(figure: Figure, latest: Sequence[tuple[Json, Run]]) -> bool:
    times, losses = figure.subplots(1, 2)
    for entry, run in [pair for pair in latest if pair[1].native and not _checks(pair[1])][
        -_MOST_LINES:
    ]:
        by_number = {e["step"]: e for e in read_events(run.dir) if e["event"] == "step"}
        steps = list(by_number.values())[:: len(by_number) // _MOST_POINTS + 1]
        timed = [step for step in steps if step["timed"]]
        times.plot(
            [s["step"] for s in timed], [s["step_time_s"] for s in timed], ".-", label=_name(entry)
        )
        losses.plot([step["step"] for step in steps], [step.get("loss") for step in steps], ".-")
    times.set(title="Seconds a step, after warm-up", ylim=(0, None))
    losses.set(title="Loss")
    for axes in (times, losses):
        axes.set_xlabel("step of the latest run")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if times.lines:
        figure.legend(loc="outside lower center", ncols=3)
    return bool(times.lines)


def _nodes(figure: Figure, runs: Sequence[Run]) -> bool:
    rows: list[tuple[str, dict[str, float]]] = []
    for run in reversed(runs):
        ranks = run.result["ranks"] if run.result and run.fault is None else []
        # The slowest comes last, and so stands for its node.
        measured = sorted((r for r in ranks if r["speed"]), key=lambda rank: -rank["speed"])
        if measured and len(rows) < _MOST_RUNS:
            rows.insert(0, (f"job {run.record.job_id}", {r["host"]: r["speed"] for r in measured}))
    if not rows:
        return False
    lowest = {
        host: speed
        for speed, host in sorted(((s, h) for _, row in rows for h, s in row.items()), reverse=True)
    }
    hosts = sorted(sorted(lowest, key=lowest.__getitem__)[:_MOST_NODES])
    grid = [[row.get(host, math.nan) for host in hosts] for _, row in rows]
    figure.set_figheight(1.8 + 0.24 * len(rows))
    axes = figure.subplots()
    cells = axes.pcolormesh(
        grid, cmap="RdYlBu", vmin=0.5, vmax=1.05, edgecolors="white", linewidth=0.5
    )
    few = len(hosts) <= 16
    axes.set_xticks(
        [n + 0.5 for n in range(len(hosts))],
        hosts,
        rotation=0 if len(hosts) < 9 else 90,
        fontsize=9 if few else 6,
    )
    axes.set_yticks([n + 0.5 for n in range(len(rows))], [name for name, _ in rows])
    for y, row in enumerate(grid if few else ()):
        for x, speed in enumerate(row):
            if not math.isnan(speed):
                colour = "black" if 0.6 < speed < 0.95 else "white"
                axes.text(x + 0.5, y + 0.5, f"{speed:.0%}", ha="center", va="center", color=colour)
    axes.invert_yaxis()
    axes.set_title(
        "Each node's slowest device, against the job's median"
        + f" ({len(hosts)} slowest nodes)" * (len(hosts) < len(lowest))
    )
    figure.colorbar(cells, format=PercentFormatter(1, 0), pad=0.01)
    return True


def _all_reduce(figure: Figure, latest: Sequence[tuple[Json, Run]]) -> bool:
    axes = figure.subplots()
    for entry, run in [pair for pair in latest if _checks(pair[1]).get("all_reduce")][
        -_MOST_LINES:
    ]:
        rows = _checks(run)["all_reduce"]
        sizes, rates = (
            [row["bytes"] / 2**20 for row in rows],
            [row["busbw_gb_per_s"] for row in rows],
        )
        axes.semilogx(sizes, rates, "o-", label=_name(entry))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title="Bus bandwidth, GB/s", xlabel="message, MiB")
    if axes.lines:
        axes.legend()
    return bool(axes.lines)


def _checks(run: Run) -> Json:
    return (run.result or {}).get("node_checks") or {}


def _name(entry: Json) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in label(entry))
    return text if len(text) <= 56 else text[:55] + "…"
