"""`estimate`: which runs it uses, and what it computes from them.

The runs are submitted to a simulated Slurm, and their events are played on a clock of their own.
"""

import json
import math
import random
import statistics
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from llmb_run import api
from llmb_run.contract.records import storage
from llmb_run.contract.records.summary import write_result
from llmb_run.estimate.failures import FailureModel
from llmb_run.estimate.request import parse_tokens
from llmb_run.runs.run import Status
from llmb_run.runs.store import Store
from support import published_runs
from support.install import sets
from support.outside_runs import ended
from support.recipes import end_run, new_run, recipe, record_exit
from support.simulated_slurm import SimulatedSlurm

DAY_S = 86_400
LLAMA = "-w pretrain_llama3.1_8b -d bf16"
TINY = "-w pretrain_llama3.1_tiny -d fp32"
# In a container, so that planning asks for no torch here.
SLURM = {"slurm": {"gpu_partition": "gpu"}, "container": {"image": "a/b:1", "runtime": "pyxis"}}
STARTUP_S, COMPILING_S, BETWEEN_S, PROBE_S, ENDING_S = 40, 25, 0.125, 3, 9


@pytest.fixture(autouse=True)
def slurm(tmp_path):  # made first, since the simulation changes the user
    with SimulatedSlurm().installed() as simulated:
        yield simulated


@pytest.fixture
def site(install):
    return install(gpu_type="h100", **SLURM)


def estimated(site, line, tokens="1T"):
    return json.loads(site.call(f"estimate {line} --tokens {tokens} --json").out)


def play(site, line, step_s=2.0, save_s=30.0, stall_s=None, end=None, last_step=None):
    """Submit a job and play its run. Return its job id and the seconds that it took."""
    site.call(f"submit {line}")
    run = Store(site.dir).load(pytest.fail).runs[-1]
    params, scale = run.record.params, run.record.scale
    tokens = params["global_batch_size"] * params["seq_len"]
    began = now = 1_700_000_000.0
    lines = []

    def after(seconds, event, **fields):
        nonlocal now
        now += seconds
        lines.append(json.dumps({"event": event, **fields, "time": now}) + "\n")

    ranks = [{"rank": n, "host": f"n{n // 8}", "device": "cuda"} for n in range(scale)]
    sizes = {"first_step": 1, "max_steps": params["max_steps"], "planned_world_size": scale}
    after(STARTUP_S, "start", ranks=ranks, **sizes, launched_at=began, process_started_at=began)
    for step in range(1, (last_step or params["max_steps"]) + 1):
        seconds = step_s + COMPILING_S * (step == 1)
        pause_s = BETWEEN_S * (step > 1) + PROBE_S * (step == 7)
        counts = {"tokens": tokens, "loss": 1, "timed": step > 5, "compiled": step == 1}
        after(pause_s + seconds, "step", step=step, step_time_s=seconds, **counts)
        if params["checkpoint_interval"] and step % params["checkpoint_interval"] == 0:
            times = {"save_s": save_s, "stall_s": stall_s or save_s, "background": bool(stall_s)}
            after(stall_s or save_s, "checkpoint", step=step, bytes=96 * 10**9, **times)
    after(ENDING_S, "end", status="completed", **end or {})
    (run.dir / "events.jsonl").write_text("".join(lines))
    record_exit(run.dir, run.record.job_id)
    end_run(run)
    return run.record.job_id, now - began


def storage_test(site, nodes, rates, path=None, **record):
    """`rates` has a value for each measurement's name, which every node or the job reports."""
    settings = {"cluster_info": {"slurm_gpu_partition": "gpu"}}
    run = new_run(site, nodes, workload="microbenchmark_storage", settings=settings, **record)
    result = asdict(write_result(run.dir))
    hosts = [f"n{number}" for number in range(nodes)]
    measurements = [
        {"name": name, "value": value, "unit": "GB/s", "better": "higher", "labels": labels}
        for name, value in rates.items()
        for place in ([{}] if name.endswith("total") else [{"node": host} for host in hosts])
        for labels in [{"path": str(path or site.dir), **place}]
    ]
    result |= {"valid": True, "invalid_reason": None, "nodes": hosts, "measurements": measurements}
    (run.dir / "result.json").write_text(json.dumps(result))
    run.status = Status("COMPLETED", run.record.job_id, 60)
    run.remember_status()
    return run.record.job_id


def on_64_nodes(save_s, rate=0.0065):
    return FailureModel(64 * rate / DAY_S, 1, save_s, save_s, restart_s=300)


@pytest.mark.parametrize(("save_s", "goodput"), [(60, 0.975), (394, 0.939)])
def test_rare_failures_give_metas_goodput_and_interval(save_s, goodput):
    model = on_64_nodes(save_s)
    best = model.best_interval()
    assert best == pytest.approx(math.sqrt(2 * save_s / (64 * 0.0065 / DAY_S)), abs=1)
    assert 10**8 / model.expected_s(10**8, best) == pytest.approx(goodput, abs=0.001)


def test_frequent_failures_take_as_long_as_in_a_simulation():
    # Meta's formula gives a goodput below zero here.
    model = FailureModel(1 / 500, period_s=1, save_s=100, stall_s=100, restart_s=300)
    rng = random.Random(0)
    total_s = 0
    for _ in range(20_000):
        needed_s = 500 + 100
        while (life_s := rng.expovariate(1 / 500)) < needed_s:
            total_s += life_s
            needed_s = 300 + 500 + 100
        total_s += needed_s
    assert model.expected_s(20_000 * 500, 500) == pytest.approx(total_s, rel=0.02)


def test_a_background_save_costs_its_stall_unless_the_next_must_wait_for_it():
    model = FailureModel(0, period_s=1, save_s=50, stall_s=2, restart_s=0)
    assert model.expected_s(1000, 100) == 1000 + 10 * 2 + 48
    assert model.expected_s(1000, 10) == 10 + 100 * 50
    assert replace(model, failures_per_s=0.1).best_interval() == 48


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("1T", 10**12),
        ("300b", 3 * 10**11),
        ("1.5e12", 15 * 10**11),
        ("1.1M", 1_100_000),
        ("76,800", 76_800),
    ],
)
def test_tokens_are_read_exactly(text, count):
    assert parse_tokens(text) == count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (f"--tokens={text}", "--tokens takes")
            for text in ("0", "-1", "1,5T", "inf", "1e99", "")
        ),
        ("--tokens 1T --price nan", "--price takes"),
        ("--tokens 1T --failure-rate -1", "--failure-rate takes"),
        ("--tokens 1T --seq-len 8", "Use --set seq_len=8"),
        ("--tokens 1T -w microbenchmark_nodes", "it trains no model"),
        ("", "--tokens"),
    ],
)
def test_bad_flags_are_refused(site, flags, message):
    assert message in site.call(f"estimate {LLAMA} --scale 8 {flags}", code=1).err


def test_without_a_run_it_models_each_scale_and_sends_nothing(site, slurm):
    slurm.is_down = True
    line = f"{LLAMA} --scale 128,8 --price 2.5"
    small, large = estimated(site, line)
    assert (small["scale"], large["scale"], large["nodes"]) == (8, 128, 16)
    # NVIDIA publishes 135.43 and 8.51 days for this.
    assert (small["days"], large["days"]) == pytest.approx((135.43, 8.51), rel=0.1)
    assert large["device_hours"] == pytest.approx(large["days"] * 24 * 128)
    assert large["cost"] == pytest.approx(2.5 * large["device_hours"])
    assert large["goodput"] * large["days"] * DAY_S * large["tokens_per_s"] == pytest.approx(
        1e12, rel=1e-4
    )
    assert {figure["basis"] for figure in large["inputs"].values()} == {large["basis"]} == {"model"}
    text = site.call(f"estimate {line} --tokens 1T").out
    assert f"{large['cost']:,.0f}" in text and "0.0065 failures" in text and "assumed" in text
    assert not slurm.jobs and not (site.dir / "workloads").exists()

    rows = api.open_install(site.dir).estimate(
        "pretrain_llama3.1_8b", dtype="bf16", scale=[128, 8], tokens=1e12, price=2.5
    )
    assert list(map(asdict, rows)) == [small, large]


@pytest.mark.parametrize(
    ("size", "scale", "gib"), [("8b", 8, 105), ("70b", 64, 912), ("405b", 512, 5290)]
)
def test_checkpoints_have_mlperfs_sizes_less_its_copy_in_bf16(site, size, scale, gib):
    [row] = estimated(
        site, f"-w pretrain_llama3.1_{size} -d bf16 --scale {scale} --set layout=manual"
    )
    assert row["checkpoint_gb"] * 1e9 * 14 / 12 / 2**30 == pytest.approx(gib, rel=0.01)


def test_a_short_run_predicts_a_long_one(site):
    job = f"{LLAMA} --scale 8"
    job_id, _ = play(site, f"{job} {sets(max_steps=20, checkpoint_interval=10, seed=3)}")
    [row] = estimated(site, f"{job} --set checkpoint_interval=70", tokens=300 * 16 * 8192)
    _, seconds = play(site, f"{job} {sets(max_steps=300, checkpoint_interval=70)}")
    assert row["days"] * DAY_S == pytest.approx(seconds, rel=0.001)
    assert row["goodput"] == pytest.approx(600 / seconds, rel=0.001)
    assert (row["steps"], row["basis"], row["checkpoint_gb"]) == (300, "measured", 96)
    assert (
        row["inputs"]["save_s"]["job_ids"] == row["inputs"]["tokens_per_s"]["job_ids"] == [job_id]
    )
    assert row["checkpoint_interval_s"] == pytest.approx(70 * (2 + BETWEEN_S))
    assert row["best_checkpoint_interval_s"] == pytest.approx(math.sqrt(60 * DAY_S / 0.0065), abs=2)


def test_another_scale_is_scaled_from_the_nearest_by_the_layout_model(site):
    modelled = {
        row["scale"]: row["tokens_per_s"] for row in estimated(site, f"{LLAMA} --scale 8,16,64,512")
    }
    small, _ = play(site, f"{LLAMA} --scale 8 --set checkpoint_interval=10", step_s=2)
    large, _ = play(site, f"{LLAMA} --scale 64", step_s=4)
    near, far = estimated(site, f"{LLAMA} --scale 16,512")
    assert near["basis"] == far["basis"] == far["inputs"]["startup_s"]["basis"] == "scaled"
    assert [row["inputs"]["step_s"]["job_ids"] for row in (near, far)] == [[small], [large]]
    assert near["tokens_per_s"] == pytest.approx(16 * 8192 / 2 * modelled[16] / modelled[8])
    assert far["tokens_per_s"] == pytest.approx(128 * 8192 / 4 * modelled[512] / modelled[64])
    # Nothing shows that the storage takes more from more nodes.
    assert (far["inputs"]["save_s"]["value"], far["inputs"]["save_s"]["basis"]) == (30, "scaled")


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ("--set seq_len=4096", {}, "seq_len"),
        ("--set tp=2", {}, "has another"),
        ("--env NCCL_ALGO=Tree", {}, "has another NCCL_ALGO"),
        ("--slurm-arg partition=old", {}, "ran on another partition"),
        ("--slurm-arg constraint=old", {}, "has another constraint"),
        ("-p", {}, "was profiled"),
        (sets(restart_drill=True, checkpoint_interval=10), {}, "was a drill"),
        ("", {"last_step": 12}, "has no valid result"),
        ("", {"end": {"slow_ranks": [1], "rank_speeds": [1, 0.5, *[1] * 6]}}, "found a fault"),
    ],
)
def test_a_run_of_other_work_or_with_a_fault_is_not_used(site, flags, options, reason):
    job_id, _ = play(site, f"{LLAMA} --scale 8 {flags}", **options)
    for row in estimated(site, f"{LLAMA} --scale 8,16"):
        [note] = [note for note in row["notes"] if f"job {job_id} " in note]
        assert row["basis"] == "model" and reason in note
    if "another" in note:
        assert estimated(site, f"{LLAMA} --scale 8 {flags}")[0]["basis"] == "measured"


def test_a_run_counts_only_while_the_config_names_its_device_and_partition(site, install):
    play(site, f"{LLAMA} --scale 8")
    for settings in ({"gpu_type": "h200"}, {"gpu_type": "h100", "slurm": {"gpu_partition": "new"}}):
        assert estimated(install(**SLURM | settings), f"{LLAMA} --scale 8")[0]["basis"] == "model"
    line = f"{LLAMA} --scale 8 --slurm-arg partition=gpu"
    assert estimated(site, line)[0]["basis"] == "measured"


def test_an_own_model_is_known_by_its_content(site):
    config = published_runs.gpt(4, 256, 4, 1024, 512)
    site.write("a.json", json.dumps(config))
    play(site, "-w pretrain_custom --scale 1 --set model=a.json")
    site.write("b.json", json.dumps(config))
    site.write("a.json", json.dumps(config | {"n_layer": 8}))
    rows = estimated(site, "-w pretrain_custom --min-scale --set model=[a.json,b.json]")
    assert [row["basis"] for row in rows] == ["model", "measured"]


def test_without_a_peak_or_a_run_it_says_what_to_run(install):
    site = install(**SLURM, gpus_per_node=2)
    error = site.call(f"estimate {TINY} --scale 2 --tokens 1M", code=1).err
    play(site, error.split("`")[1].removeprefix("llmb-run submit").removesuffix("--wait"))
    two, four = estimated(site, f"{TINY} --scale 2,4", "1M")
    assert (two["basis"], four["basis"]) == ("measured", "scaled")
    assert four["tokens_per_s"] == 2 * two["tokens_per_s"] and "stays as fast" in four["notes"][0]


def test_saves_follow_the_storage_test_of_the_installs_folder(site, tmp_path):
    def seconds(figure):
        rows = estimated(site, f"{LLAMA} --scale 8,32,512")
        return [row["inputs"][figure]["value"] for row in rows], rows[0]["inputs"][figure][
            "job_ids"
        ]

    size = 8_030_261_248 * 12 / 1e9
    local = storage_test(site, 4, {storage.WRITE_ALONE: 0.5})
    assert seconds("save_s") == (pytest.approx([size / 0.5, size / 2, size / 32], abs=0.2), [local])
    rates = {
        storage.WRITE_ALONE: 3,
        storage.WRITE_TOTAL: 8,
        storage.READ_ALONE: 6,
        storage.READ_TOTAL: 20,
    }
    shared = storage_test(site, 4, rates)
    storage_test(site, 4, {storage.WRITE_ALONE: 99}, path=tmp_path / "scratch")
    storage_test(site, 4, {storage.WRITE_ALONE: 99}, resources={"partition": "other"})
    assert seconds("save_s") == (pytest.approx([size / 3, size / 8, size / 8], abs=0.2), [shared])
    assert seconds("load_s") == (pytest.approx([size / 6, size / 20, size / 20], abs=0.2), [shared])
    play(site, f"{LLAMA} --scale 8 --set checkpoint_interval=10", save_s=80)
    assert seconds("save_s")[0] == pytest.approx([80, 30, 30], rel=0.01)


def test_a_background_save_costs_its_stall_and_a_plain_one_its_time(site):
    background = f"{LLAMA} --scale 8 --set checkpoint_background=true"
    play(site, f"{background} --set checkpoint_interval=10", save_s=15, stall_s=1)
    [quick], [plain] = estimated(site, background), estimated(site, f"{LLAMA} --scale 8")
    assert [row["inputs"]["stall_s"]["value"] for row in (quick, plain)] == [1, 15]
    assert quick["goodput"] > plain["goodput"]
    assert "has no effect" not in site.call(f"estimate --tokens 1T {background}").err
    assert "has no effect" in site.call(f"submit --dry-run {background}").err


def test_a_drill_gives_its_wait_and_its_load_and_not_its_speed(site):
    job = f"{LLAMA} --scale 8"
    usual, _ = play(site, job)
    drill, _ = play(site, f"{job} {sets(restart_drill=True, checkpoint_interval=10)}", step_s=9)
    path = Path(site.job(drill)["run_dir"], "result.json")
    result = json.loads(path.read_text())
    phases = {"detection": 20, "waiting": 130, "startup": 1, "loading": 1, "compiling": 1}
    requeue = {"drill": True, "requeued": True, "lost_steps": 5, "repeated": 45, "total": 198}
    by_hand = {"drill": False, "requeued": False, "waiting": DAY_S}
    result["recoveries"] = [requeue | phases, requeue | phases | by_hand]
    result["checkpoint"]["load_s"] = 17
    path.write_text(json.dumps(result))
    [row] = estimated(site, job)
    assert row["restart_s"] == pytest.approx(150 + STARTUP_S + COMPILING_S + 17)
    assert [row["inputs"][name]["job_ids"] for name in ("step_s", "load_s")] == [[usual], [drill]]


def test_a_run_that_nobody_saw_end_counts_while_slurm_is_down(site, slurm):
    play(site, f"{LLAMA} --scale 8")
    [state] = site.dir.glob("workloads/*/experiments/*/*/state.json")
    state.unlink()
    slurm.is_down = True
    assert estimated(site, f"{LLAMA} --scale 8")[0]["basis"] == "measured"


def test_a_run_that_would_never_finish_gets_no_days(site):
    job = f"{LLAMA} --scale 512 --price 2"
    [row] = estimated(site, f"{job} --set checkpoint_interval=0", "1000T")
    assert row["days"] is row["cost"] is row["checkpoint_interval_s"] is None
    assert f"Set checkpoint_interval={row['best_checkpoint_interval_steps']}" in row["notes"][-1]
    assert "hardly advance" in site.call(f"estimate {job} --tokens 1T --failure-rate 1e9").out
    [row] = estimated(site, f"{job} --failure-rate 0")
    assert row["goodput"] > 0.99 and row["best_checkpoint_interval_s"] is None


def test_an_outside_recipe_needs_a_run_that_gives_its_tokens(install, tmp_path):
    site = install(
        gpu_type="h100", **SLURM, **recipe(tmp_path / "repo", "pretrain_x", scales=[8, 16])
    )
    line = "estimate -w pretrain_x_1b --scale 8,16 --tokens 1T"
    log = "".join(
        f"iteration {number}/ 50 | elapsed time per iteration (ms): 12270.0 | "
        "global batch size: 128 | lm loss: 1.0 |\n"
        for number in range(1, 51)
    )
    record = {
        "scale": 8,
        "model_size": "1b",
        "settings": {"cluster_info": {"slurm_gpu_partition": "gpu"}},
    }
    ended(site, log, proxy=True, **record)
    error = site.call(line, code=1).err
    assert "First run `llmb-run submit -w pretrain_x_1b" in error and "a proxy" in error
    ended(site, log, env={"MAX_STEPS": "50"}, **record)
    assert "--seq-len" in site.call(line, code=1).err
    eight, sixteen = json.loads(site.call(f"{line} --seq-len 8192 --failure-rate 0 --json").out)
    # NVIDIA's own figures for this step time.
    assert (eight["tokens_per_s"], eight["days"]) == pytest.approx((85_459, 135.43), rel=1e-4)
    assert (eight["basis"], sixteen["basis"], eight["checkpoint_gb"]) == ("measured", "scaled", 14)


def test_the_layout_model_is_as_close_to_published_runs_as_the_docs_say():
    series = [*published_runs.recipes(), *published_runs.torchtitan(), *published_runs.bridge()]
    errors = [run.error for runs in series for run in runs]
    assert -0.34 < min(errors) < max(errors) < 0.67 and statistics.median(map(abs, errors)) < 0.22
    ratios = [(1 + runs[1].error) / (1 + runs[0].error) for runs in series if runs[1:]]
    assert ratios == pytest.approx([1] * 14, abs=0.05)
