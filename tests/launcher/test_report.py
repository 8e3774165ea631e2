"""From recorded runs to reports."""

import csv
import io
import json
import random
import re
import statistics
import tarfile

import pytest
import zstandard
from scipy import stats

from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.summary import summarise
from llmb_run.report.statistics import Estimate, ratio_interval, t_quantile
from support import in_browser
from support.recipes import recorded_run

HOSTILE = "=1+1|<script>document.title='run'</script>$x^$"


def report(site, more=""):
    return json.loads(site.call(f"report --format json {more}").out)


@pytest.mark.parametrize(("dof", "tabled"), [(1, 12.706), (2, 4.303), (10, 2.228), (30, 2.042)])
def test_t_quantiles_are_those_of_the_tables(dof, tabled):
    assert t_quantile(dof) == pytest.approx(tabled, abs=5e-4)


def test_the_ratio_interval_is_welchs():
    rng = random.Random(1)
    samples = [[rng.gauss(mean, 3) for _ in range(count)] for mean, count in ((90, 4), (100, 7))]
    sides = [
        Estimate(statistics.mean(s), statistics.stdev(s) / statistics.mean(s), len(s))
        for s in samples
    ]
    relative = ([value / side.mean for value in s] for s, side in zip(samples, sides, strict=True))
    margin = stats.ttest_ind(*relative, equal_var=False).confidence_interval().high
    low, high = ratio_interval(*sides)
    assert high / low == pytest.approx(2.718281828459045 ** (2 * margin))


def test_means_intervals_scaling_and_invalid_runs(install):
    site, rates = install(), [60_000, 61_000, 59_500]
    for rate in rates:
        recorded_run(site, rate)
    recorded_run(site, 108_300, scale=16)
    broken = recorded_run(site, 5, state="FAILED")
    content = report(site)
    small, large = content["configurations"]
    assert small["tokens_per_s"]["ci95"] == pytest.approx(
        stats.t.interval(0.95, 2, statistics.mean(rates), stats.sem(rates))
    )
    assert small["mfu"]["mean"] == pytest.approx(statistics.mean(rates) * 5e10 / 8 / 989e12)
    assert (small["scaling_efficiency"], large["scaling_efficiency"]) == pytest.approx((1, 0.9))
    assert small["outliers"] == []
    assert [run["job_id"] for run in content["invalid"]] == [broken.record.job_id]
    assert "no end record" in site.call("report").out
    assert len(report(site, "--scale 16")["configurations"]) == 1


@pytest.mark.parametrize(
    "rates", [[80_000, 40_000], [80_000, 40_000, 80_100], [80_000, 40_000, 79_000, 81_000]]
)
def test_a_repeat_at_half_speed_is_flagged(install, rates):
    site = install()
    for rate in rates:
        recorded_run(site, rate)
    assert report(site)["configurations"][0]["outliers"] == ["2"]


def test_a_slow_device_is_named(install):
    site = install()
    recorded_run(site, 60_000, speeds=[1, 1, 1, 1, 1, 0.5, 1, 1])
    out = site.call("report").out
    assert "node1 cuda:1 (rank 5) ran at 50%" in out and "--exclude node1" in out
    assert "slow: node1" in site.call("jobs").out


@pytest.mark.parametrize("name", ["run.json", "result.json"])
@pytest.mark.parametrize("content", ["{", "[]", '{"schema_version": 1}', '{"schema_version": 99}'])
def test_one_damaged_run_hides_no_other(install, name, content):
    site = install()
    damaged, _ = recorded_run(site, 1000), recorded_run(site, 2000)
    (damaged.dir / name).write_text(content)
    for line in ("jobs", "report"):
        answer = site.call(line)
        assert str(damaged.dir) in answer.err and re.search("2,?000", answer.out)


def test_a_field_that_a_result_lacks_is_filled_in(install):
    site = install()
    path = recorded_run(site, 1000).dir / "result.json"
    whole = json.loads(path.read_text())
    for name in whole.keys() - {"schema_version", "valid", "step_time_s"}:
        path.write_text(json.dumps({key: whole[key] for key in whole.keys() - {name}}))
        [job] = json.loads(site.call("jobs --json").out)
        assert job["result"].keys() == whole.keys()
        for line in ("jobs show 1", "report"):
            answer = site.call(line)
            assert "pretrain_x" in answer.out and answer.err == ""


def test_jobs_filters(install):
    site = install()
    recorded_run(site, 1000)
    recorded_run(site, 1000, scale=16, state="TIMEOUT")
    for flags, expected in (
        ("--state timeout", ["2"]),
        ("--scale 8", ["1"]),
        ("-w other", []),
        ("--last 1", ["2"]),
    ):
        assert [
            job["job_id"] for job in json.loads(site.call(f"jobs --json {flags}").out)
        ] == expected
    assert "No job has the id 9" in site.call("jobs show 9", code=1).err


@pytest.mark.parametrize(
    ("logged", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "out of memory"),
        (
            "[rank3]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)",
            "NCCL time-out",
        ),
        ("torch.distributed.DistStoreError: Timed out after 901 seconds", "rendezvous time-out"),
        (
            "torch.distributed.DistNetworkError: The server socket has failed to listen on any "
            "local network address. port: 31575, useIpv6: false, code: -98, name: EADDRINUSE",
            "port in use",
        ),
        ("slurmstepd: error: pyxis: failed to import docker image", "image pull"),
        ("ModuleNotFoundError: No module named 'peft'", "missing module"),
        ("ERROR: a/b is a gated model. Accept its licence", "gated model"),
        ("*** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "time limit"),
        ("srun: error: Node failure on n2", "node failure"),
    ],
)
def test_a_failed_job_shows_its_cause_and_the_line(install, logged, cause):
    site = install()
    run = recorded_run(site, 1000, state="FAILED")
    run.log.write_text(f"step 1\n{logged}\nChildFailedError: \nFAILURE: exit status 1\n")
    out = site.call("jobs show 1").out
    assert f"Likely cause: {cause}" in out and logged in out


def test_what_makes_a_result_invalid(install):
    events = list(stream_events(recorded_run(install(), 60_000).dir))
    start, *steps, end = events
    faults = {
        "not finite at step 1": [start, steps[0] | {"loss": None}, *steps[1:], end],
        "no end record": events[:-1],
        "world size is 8, not 16": [start | {"planned_world_size": 16}, *steps, end],
        "each of the 20 steps once": [start, *steps[1:], end],
        "a step event lacks step_time_s": [start, {"event": "step", "step": 1, "timed": True}, end],
        "nothing was measured": [start | {"max_steps": 0}, end],
        "is impossible": [start | {"peak": start["peak"] | {"tflops": 312}}, *steps, end],
    }
    assert summarise(events).valid
    for reason, damaged in faults.items():
        assert reason in summarise(damaged).invalid_reason
    assert summarise([start | {"peak": None}, *steps, end]).mfu is None
    again = [start, *steps[:15], start | {"first_step": 11}, *steps[10:], end]
    assert summarise(again) == summarise(events)


def test_users_text_stays_text_in_csv_and_markdown(install):
    site = install()
    recorded_run(site, 1000, workload="=cmd()", env={"NOTE": HOSTILE})
    [row] = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    assert (row["workload"], float(row["tokens_per_s_mean"])) == ("'=cmd()", 1000)
    assert r"1+1\|\<script\>" in site.call("report --format markdown").out


@pytest.mark.slow
@pytest.mark.program("chromium")
def test_the_page_in_a_browser(install, tmp_path):
    site = install()
    for scale in (8, 16):
        recorded_run(site, 7000 * scale, scale, env={"NOTE": HOSTILE})
    site.call("report --output base.json")
    recorded_run(site, 30_000, env={"NOTE": HOSTILE}, speeds=[1] * 7 + [0.5])
    site.call("report --baseline base.json --output page.html")
    # One scale would be a single dot.
    assert "<h2>Scaling" not in (site.dir / "page.html").read_text()
    recorded_run(site, 7000 * 16, 16, env={"NOTE": HOSTILE})
    site.call("report --baseline base.json --output page.html")
    page = in_browser(site.dir / "page.html", tmp_path)
    headings = re.findall(r"<h2>(.*?)</h2>", page)
    assert headings[0].startswith("Fail: 1 of 2")
    assert headings[2:] == [
        "Before: the baseline",
        "After: the judged runs",
        "Scaling",
        "Step time and loss",
        "Speed of each node",
        "Hardware and software",
    ]
    assert page.count("<svg") == 3 and page.count("--exclude node1") == 1 and "580.1" in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert not re.findall(r"""(?:src|href)=["'](?!#|data:)""", page)


def test_a_record_with_bytes_that_are_not_utf8_is_read(install):
    site = install()
    variables = {"NOTE": "caf\udce9"}
    recorded_run(site, 1000, env=variables, start={"environment": variables})
    assert len(site.json("jobs")) == 1


def test_an_archive_has_no_bulk_or_secrets_and_reads_like_the_install(install):
    site = install(environment={"HF_TOKEN": "hf_made_up_1"})
    run = recorded_run(site, 1000)
    run.log.write_text("using hf_made_up_1\nWANDB_API_KEY=made_up_2\nstep 1  5 tokens/s\n")
    for name in ("checkpoints/step-1/a", "model/b", "torch_profile/c", "d.nsys-rep"):
        site.write(run.dir / name, "gigabytes")
    (run.dir / "link").symlink_to(site.config)
    site.call("archive")
    [path] = site.dir.glob("llmb-archive_*.tar.zst")
    with zstandard.open(path) as stream:
        content = stream.read()
    assert not re.search(b"made_up|gigabytes", content) and b"step 1  5 tokens/s" in content
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        assert [member.issym() for member in tar if member.name.endswith("/link")] == [True]
    assert "already exists" in site.call("archive --output", path, code=1).err

    expected = report(site)["configurations"]
    site.config.unlink()
    assert report(site, path.name)["configurations"] == expected
    assert "no run since" in site.call(f"compare {path.name} --baseline {path.name}", code=3).out
    path.write_bytes(path.read_bytes()[:-40])
    assert "not a complete .tar.zst" in site.call("report", path, code=1).err
