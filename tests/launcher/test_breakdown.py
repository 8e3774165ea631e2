"""A step's breakdown and a trace's summary, from recorded runs to what the commands show."""

import csv
import io
import json

import pytest

from llmb_run.contract.records.event_types import BREAKDOWN_PARTS
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.summary import write_result
from llmb_run.contract.records.trace_summary import Operator, TraceSummary
from support.recipes import recorded_run


def add_breakdown(run, step=20, **seconds):
    parts = dict.fromkeys(BREAKDOWN_PARTS, 0) | seconds
    EventWriter(run.dir).append("step_breakdown", step=step, seconds=parts)
    return write_result(run.dir)


@pytest.mark.parametrize(
    ("seconds", "bound"),
    [
        ({"compute": 6, "optimizer": 5, "communication": 9}, "compute"),
        ({"compute": 9, "communication": 11}, "communication"),
        ({"compute": 9, "data": 11}, "data"),
        ({"compute": 16, "host": 9, "communication": 4}, "host"),
        ({"compute": 16, "host": 7, "communication": 4}, "compute"),
    ],
)
def test_the_largest_part_bounds_a_run(install, seconds, bound):
    assert add_breakdown(recorded_run(install(), 1000), **seconds).bound_by == bound


def test_every_view_has_the_breakdown(install):
    site = install()
    recorded_run(site, 1000)  # as a release without it left it
    assert "breakdown" not in site.call("jobs show 1").out
    assert "BOUND BY" not in site.call("report").out
    add_breakdown(recorded_run(site, 1000), data=2, compute=4, communication=12, optimizer=2)
    add_breakdown(recorded_run(site, 1000), data=2, compute=8, communication=10)
    shown = " ".join(site.call("jobs show 2").out.split())
    assert "data 0.100 s (10%), compute 0.200 s (20%), communication 0.600 s (60%)" in shown
    assert "Bound by: communication" in shown

    expected = {"data": 0.1, "compute": 0.3, "communication": 0.55, "optimizer": 0.05}
    [configuration] = json.loads(site.call("report --format json").out)["configurations"]
    assert configuration["step_breakdown_s"] == pytest.approx(expected)
    [row] = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    assert {part: float(row[f"step_{part}_s"]) for part in expected} == pytest.approx(expected)
    assert configuration["bound_by"] == row["bound_by"] == "communication"
    assert "10.0% 30.0% 55.0% 5.0% communication" in " ".join(site.call("report").out.split())


def test_a_resumed_run_drops_the_figures_of_steps_that_it_repeats(install):
    run = recorded_run(install(), 1000)
    add_breakdown(run, step=10, compute=10)
    add_breakdown(run, step=20, data=10)
    log = EventWriter(run.dir)
    log.append("start", ranks=[], first_step=11, max_steps=20, planned_world_size=8)
    parts = add_breakdown(run, step=20, communication=10).step_breakdown_s
    assert (parts.data, parts.compute, parts.communication) == pytest.approx((0, 0.5, 0.5))


@pytest.mark.parametrize("value", [-1, "1", None, 1e200])
def test_a_damaged_breakdown_is_named(install, value):
    found = add_breakdown(recorded_run(install(), 1000), compute=value)
    assert "seconds is missing or has an impossible value" in found.invalid_reason


def test_jobs_show_gives_traces_in_every_state(install):
    site = install()
    run = recorded_run(site, 1000, profile=True)

    def shown():
        return " ".join(site.call("jobs show 1").out.split())

    assert "Trace: none in" in shown()
    site.write(run.dir / "nsys_profile/n1-7.nsys-rep", "")
    assert "n1-7.nsys-rep `nsys stats" in shown()
    (run.dir / "nsys_profile/n1-7.nsys-rep").unlink()

    trace, _ = (site.write(run.dir / f"torch_profile/rank{n}.pt.trace.json", "") for n in (2, 10))
    assert f"{trace} and 1 more" in shown() and "wrote no summary" in shown()
    summary = trace.with_name("rank2.summary.json")
    TraceSummary(2, "gpu", [Operator("aten::mm", 12, 0.5, 0.25)]).write(summary)
    trace.unlink()
    assert f"{trace} (deleted)" in shown() and "25.0% 0.5000 12 aten::mm" in shown()
    first, second = site.job(1)["traces"]
    assert (first["path"], first["exists"], second["exists"]) == (str(trace), False, True)
    assert first["summary"]["top_operators"][0]["name"] == "aten::mm"
    summary.write_text('{"schema_version": 1, "top_operators": [3]}')
    assert "rank2.summary.json is damaged" in shown()
