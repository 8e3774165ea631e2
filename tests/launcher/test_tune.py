"""`tune` against a simulated Slurm, whose jobs run at planted rates. tests/jobs has real ones."""

import json
import shlex
from collections import Counter
from itertools import count, cycle
from unittest import mock

import pytest

from llmb_run import api
from llmb_run.schedulers.commands import CommandResult
from support.exactly_once import TrialsOnce, run_sequences
from support.simulated_slurm import Killed, files_in
from support.tuning import CRASH, OUT_OF_MEMORY, WorkingSlurm

JOB = "-w pretrain_llama3.1_8b -d bf16 --scale 8"
TUNE = f"tune {JOB} --sweep-env MODE=a,b,c"
PAIR = f"tune {JOB} --sweep-env MODE=a,b"
RATES = {"a": 800, "b": 1000, "c": 900}
# Two turns of all, and one of the first two.
USUAL_ORDER = "abc" + "cba" + "cb"
SECRET = "hf_" + "q7Zx" * 9


@pytest.fixture
def slurm():
    with WorkingSlurm(lambda record: RATES[record["env"]["MODE"]]).installed() as simulated:
        yield simulated


@pytest.fixture
def site(install, slurm):
    # In a container, so that planning asks for no torch here.
    image = {"image": "example/torch:1", "runtime": "pyxis"}
    return install(gpu_type="h100", slurm={"gpu_partition": "gpu"}, container=image)


def tuned(site, line=TUNE, code=0, **options):
    return json.loads(site.call(f"{line} --json", code=code, **options).out)


def modes(slurm):
    return "".join(record["env"]["MODE"] for record in slurm.records)


def places(tuning):
    return {each["settings"]["MODE"]: each["place"] for each in tuning["candidates"]}


def in_turn(**outcomes):
    """Each mode's outcomes one after the other, or else its usual rate."""
    queues = {mode: iter(values) for mode, values in outcomes.items()}

    def outcome(record):
        mode = record["env"]["MODE"]
        return next(queues.get(mode, iter(())), RATES[mode])

    return outcome


def test_the_winner_its_interval_and_its_line(site, slurm):
    slurm.outcome = in_turn(b=[1000, 1010, 990], c=[900, 909, 891])
    given = "--set max_steps=500 --set checkpoint_interval=2 --set time_limit=9h --exclude n9"
    tuning = tuned(site, f"{TUNE} {given}")
    assert modes(slurm) == USUAL_ORDER
    assert list(places(tuning).items()) == [("b", "winner"), ("c", "slower"), ("a", "slower")]
    winner, second, _ = tuning["candidates"]
    # By tables of t: 4.303 for two degrees of freedom, and 2.776 for Welch's four.
    assert winner["tokens_per_s"]["ci95"] == pytest.approx([975.16, 1024.84], abs=0.1)
    assert second["relative_ci95"] == pytest.approx([0.8798, 0.9206], abs=2e-4)
    assert "#2 (MODE=b) is 11.1% faster than #3 (MODE=c)" in tuning["reason"]
    assert tuning["spent_device_hours"] == pytest.approx(8 * 8 / 60)

    trial = slurm.records[0]["params"]
    assert (trial["max_steps"], trial["checkpoint_interval"]) == (15, 0)
    assert all("--time=00:30:00" in job.script and "n9" in job.script for job in slurm.jobs)
    [job] = site.plan(tuning["submit"].removeprefix("llmb-run submit"))
    assert job["env"] == {"MODE": "b"} and job["time_limit_s"] == 9 * 3600
    assert (job["params"]["max_steps"], job["params"]["checkpoint_interval"]) == (500, 2)
    assert tuning["submit"].endswith("--exclude=n9")


@pytest.mark.slow
def test_leaders_that_cannot_be_told_apart(site, slurm):
    slurm.outcome = in_turn(b=cycle([990, 1010]), c=cycle([1008, 988]))
    said = site.call(TUNE)
    assert Counter(modes(slurm)) == {"a": 2, "b": 6, "c": 6}
    assert "The leaders (#2, #3) are tied" in said.out and "winner" not in said.out
    assert said.out.count("\nllmb-run submit") == 2
    assert said.err.index("Budget: 72 device-hours") < said.err.index("Submitted job")
    again = tuned(site, "tune --resume")
    assert (again["verdict"], again["submit"], len(slurm.jobs)) == ("tie", None, 14)


@pytest.mark.slow
def test_one_lucky_run_does_not_win(site, slurm):
    slurm.outcome = in_turn(a=[1100])
    assert places(tuned(site))["b"] == "winner"


@pytest.mark.slow
def test_the_budget_holds_even_if_every_trial_runs_to_its_limit(site, slurm):
    slurm.elapsed_s = 600
    tuning = tuned(site, f"{TUNE} --budget 6 --trial-time 10m", code=3)
    assert (len(slurm.jobs), tuning["verdict"], tuning["submit"]) == (4, "incomplete", None)
    assert tuning["spent_device_hours"] <= 6 and "winner" not in places(tuning).values()
    assert tuned(site, "tune --resume", code=3) == tuning
    [advice] = tuning["reason"].split("`")[1::2]
    tuned(site, advice.removeprefix("llmb-run "), code=3)
    assert len(slurm.jobs) == 6
    assert tuned(site, "tune --resume --budget 10.7")["verdict"] == "winner"
    assert modes(slurm) == USUAL_ORDER


@pytest.mark.slow
def test_time_that_a_trial_leaves_goes_to_the_next(site, slurm):
    assert tuned(site, f"{TUNE} --budget 2.5 --trial-time 10m")["verdict"] == "winner"
    assert slurm.most_live == 1


@pytest.mark.slow
def test_trials_that_could_share_a_node_take_turns(site, slurm):
    tuned(site, "tune -w pretrain_llama3.1_tiny -d bf16 --scale 1 --sweep-env MODE=a,b")
    assert slurm.most_live == 1
    tuned(site)
    assert slurm.most_live > 1


@pytest.mark.parametrize(("stop_at", "again"), [(0, "tune"), (2, TUNE), (4, "tune")], ids=range(3))
@pytest.mark.slow
def test_ctrl_c_and_a_resume_send_each_trial_once(site, slurm, stop_at, again):
    usual, calls = slurm.outcome, count()

    def outcome(record):
        if next(calls) == stop_at:
            raise KeyboardInterrupt
        return usual(record)

    slurm.outcome = outcome
    assert "tune --resume" in site.call(TUNE, code=130).err
    assert places(tuned(site, f"{again} --resume"))["b"] == "winner"
    assert modes(slurm) == USUAL_ORDER and len(slurm.jobs) == 8


@pytest.mark.parametrize("fault", ["kill_taken", "kill_lost", "timeout_taken", "limit"])
@pytest.mark.slow
def test_a_fault_in_sbatch_loses_and_doubles_no_trial(site, slurm, fault):
    slurm.faults = [None, None, None, None, fault]
    try:
        site.call(TUNE, code=None)
    except Killed:
        slurm.sleep(600)
    assert tuned(site, "tune --resume")["verdict"] == "winner"
    assert Counter(modes(slurm)) == {"a": 2, "b": 3, "c": 3}


@pytest.mark.slow
def test_failures_and_coming_back_after_a_repair(site, slurm):
    slurm.outcome = in_turn(a=[OUT_OF_MEMORY] * 2, b=[CRASH] * 3, c=["NODE_FAIL"] * 3)
    tuning = tuned(site)
    assert places(tuning) == {"c": "winner", "a": "failed", "b": "failed"}
    _, too_large, broken = (each["reason"] for each in tuning["candidates"])
    assert "does not fit" in too_large and "failed 3 times" in broken
    assert "only candidate" in tuning["reason"]
    tuning = tuned(site, "tune --resume --exclude n1")
    assert places(tuning) == {"b": "winner", "c": "slower", "a": "failed"}
    assert modes(slurm).count("a") == 2 and slurm.records[-1]["nodes"] == ["n2"]


@pytest.mark.slow
def test_a_leader_that_runs_out_of_memory_later_does_not_win(site, slurm):
    slurm.outcome = in_turn(b=[1000, 1000, OUT_OF_MEMORY, OUT_OF_MEMORY])
    assert places(tuned(site)) == {"c": "winner", "a": "slower", "b": "failed"}


@pytest.mark.slow
def test_trials_that_met_their_limit_are_only_repeated_with_more_time(site, slurm):
    slurm.outcome = in_turn(**dict.fromkeys(RATES, ("TIMEOUT",) * 2))
    assert tuned(site, f"{TUNE} --trial-time 1m --budget 9", code=2)["verdict"] == "failed"
    tuned(site, "tune --resume", code=2)
    assert len(slurm.jobs) == 6
    assert tuned(site, "tune --resume --trial-time 5m")["verdict"] == "winner"


@pytest.mark.slow
def test_cancelling_a_trial_stops_the_tuning(site, slurm):
    slurm.outcome = in_turn(b=["CANCELLED"])
    assert "was cancelled" in site.call(TUNE, code=2).err
    assert modes(slurm) == "abc"
    assert places(tuned(site, "tune --resume"))["b"] == "winner"


def on_nodes(speed_of, rates):
    """Each mode's rate, at the speed of the job's slowest node."""
    return lambda record: rates[record["env"]["MODE"]] * min(map(speed_of, record["nodes"]))


@pytest.mark.parametrize("honours_nodelist", [True, False])
@pytest.mark.slow
def test_a_slow_node_that_takes_every_other_trial_does_not_decide(site, slurm, honours_nodelist):
    nodes = cycle([["n1"], ["n2"]])
    slurm.place = lambda asked, _: asked if asked and honours_nodelist else next(nodes)
    slurm.outcome = on_nodes({"n1": 1, "n2": 0.94}.get, {"a": 1000, "b": 1030})
    tuning = tuned(site, PAIR)
    assert places(tuning)["b"] == "winner" and "3.0% faster" in tuning["reason"]


@pytest.mark.slow
def test_trials_of_several_nodes_follow_the_first(site, slurm):
    free = ([f"n{first}", f"n{first + 1}"] for first in count(1, 2))
    slurm.place = lambda asked, _: asked or next(free)
    tuning = tuned(site, PAIR.replace("--scale 8", "--scale 16"))
    assert {tuple(record["nodes"]) for record in slurm.records} == {("n1", "n2")}
    assert tuning["submit"].endswith("MODE=b")


@pytest.mark.slow
def test_a_lead_that_the_nodes_could_explain_is_no_win(site, slurm):
    def outcome(record):
        record["nodes"][:] = [f"node-of-{record['env']['MODE']}"]
        return RATES[record["env"]["MODE"]]

    slurm.place, slurm.outcome = lambda *_: ["any"], outcome
    tuning = tuned(site, PAIR)
    assert (tuning["verdict"], tuning["submit"]) == ("tie", None)
    assert "same nodes" in tuning["reason"]


@pytest.mark.parametrize("fault", ["busy", "refused"])
@pytest.mark.slow
def test_nodes_that_never_come_back_do_not_stall_it(site, slurm, fault):
    free = ([f"n{number}"] for number in count())
    slurm.place = lambda asked, _: None if asked else next(free)
    slurm.banned = "--nodelist" if fault == "refused" else None
    began = slurm.now()
    tuning = tuned(site, PAIR)
    assert places(tuning)["b"] == "winner" and "rarely ran on the same nodes" in tuning["notes"][0]
    assert slurm.now() - began < 300 and not slurm.live()


@pytest.mark.slow
def test_a_long_queue_is_waited_out_also_after_a_resume(site, slurm):
    opens_at = slurm.now() + 200
    slurm.place = lambda *_: ["n1"] if slurm.now() > opens_at else None
    slurm.faults = ["ctrl_c"]
    site.call(PAIR, code=130)
    tuned(site, "tune --resume")
    assert {job.state for job in slurm.jobs} == {"COMPLETED"}


@pytest.mark.parametrize("change", ["driver", "torch", "code"])
@pytest.mark.slow
def test_a_change_before_a_resume_does_not_decide(site, slurm, monkeypatch, change):
    slurm.outcome = on_nodes(lambda _: 1, {"a": 1000, "b": 1030})
    tuned(site, f"{PAIR} --budget 2.2 --trial-time 15m", code=3)
    assert modes(slurm) == "ab"
    tuned(site, "tune --resume --budget 2.3", code=3)
    slurm.outcome = on_nodes(lambda _: 1.2, {"a": 1000, "b": 1030})
    if change == "code":
        monkeypatch.setattr("llmb_run.runs.snapshot._JOB_MODULES", ("__init__.py",))
    else:
        slurm.versions = {change: "new"}
    tuning = tuned(site, "tune --resume --budget 50")
    assert places(tuning)["b"] == "winner" and "3.0% faster" in tuning["reason"]
    assert f"differ in {change}" in tuning["notes"][0]


@pytest.mark.parametrize(
    "luck", [500, CRASH, OUT_OF_MEMORY, "TIMEOUT", "PREEMPTED"], ids=lambda luck: str(luck)[:9]
)
@pytest.mark.slow
def test_one_unlucky_trial_does_not_cost_the_best_its_win(site, slurm, luck):
    slurm.outcome = in_turn(b=[luck])
    tuning = tuned(site)
    assert places(tuning)["b"] == "winner" and "11.1% faster" in tuning["reason"]
    assert "2001" in tuning["notes"][0]


@pytest.mark.slow
def test_a_node_that_breaks_is_left(site, slurm):
    def outcome(record):
        is_broken = record["nodes"] == ["n1"] and slurm.records
        return CRASH if is_broken else RATES[record["env"]["MODE"]]

    slurm.outcome = outcome
    assert places(tuned(site)) == {"b": "winner", "c": "slower", "a": "slower"}


@pytest.mark.slow
def test_nobody_wins_by_outlasting_a_cluster_that_fails(site, slurm):
    slurm.outcome = lambda record: CRASH if len(slurm.records) > 2 else RATES[record["env"]["MODE"]]
    assert tuned(site, PAIR, code=2)["verdict"] == "failed"
    slurm.outcome = lambda record: "PREEMPTED"
    assert "failed nodes or preemption" in site.call("tune --resume", code=2).err


@pytest.fixture
def no_time(install, slurm):
    """A site that bans sbatch's --time, and on which the first trials of `a` hang."""
    slurm.outcome = in_turn(a=["RUNNING"] * 2)
    image = {"image": "example/torch:1", "runtime": "pyxis"}
    options = {"gpu_partition": "gpu", "omit": ["time"]}
    return install("no-time", gpu_type="h100", slurm=options, container=image)


@pytest.mark.slow
def test_it_ends_trials_that_slurm_lets_run_on(no_time, slurm):
    tuning = tuned(no_time, f"{PAIR} --budget 0.6 --trial-time 2m", code=3)
    assert [job.state for job in slurm.jobs] == ["CANCELLED"] * 2
    assert "timed out" in tuning["candidates"][0]["reason"]
    assert 8 * slurm.node_seconds / 3600 <= tuning["spent_device_hours"] <= 0.6


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.slow
def test_a_trial_that_cannot_be_cancelled_stops_the_tuning(no_time, slurm, code):
    slurm.scancel_answer = CommandResult(code, "", "Access/permission denied" * code)
    assert "jobs cancel 2000" in no_time.call(f"{PAIR} --trial-time 10s", code=2).err
    assert len(slurm.jobs) == 1


@pytest.mark.slow
def test_ctrl_c_leaves_no_trial_without_a_limit(no_time, slurm):
    slurm.faults = ["ctrl_c"]
    no_time.call(PAIR, code=130)
    assert [job.state for job in slurm.jobs] == ["CANCELLED"]


@pytest.mark.slow
def test_a_requeued_trial_is_ended_and_paid_for(site, slurm):
    slurm.outcome, sleep = in_turn(a=["RUNNING"]), slurm.sleep

    def requeue_in_time(seconds):
        first = slurm.jobs[0]
        if first.state == "RUNNING" and slurm.node_seconds >= 100:
            slurm.requeue(first)
        sleep(seconds)

    slurm.place = lambda *_: None if slurm.records and slurm.jobs[0].is_live else ["n1"]
    with mock.patch("time.sleep", requeue_in_time):
        tuning = tuned(site, PAIR)
    assert slurm.jobs[0].state == "CANCELLED" and tuning["verdict"] == "winner"
    assert tuning["spent_device_hours"] == pytest.approx(8 * (100 + 6 * 60) / 3600, abs=0.03)


@pytest.mark.slow
def test_the_budget_counts_whole_minutes_and_whole_nodes(site, slurm):
    line = "tune -w pretrain_llama3.1_tiny -d bf16 --scale 1 --sweep-env MODE=a,b,c"
    tuning = tuned(site, f"{line} --set exclusive=true --trial-time 20s --budget 0.35", code=3)
    assert len(slurm.jobs) == 2 and tuning["spent_device_hours"] == pytest.approx(2 * 8 / 60)


@pytest.mark.slow
def test_an_overrun_is_allowed_for_in_later_trials(site, slurm):
    slurm.elapsed_s = 180
    tuning = tuned(site, f"{TUNE} --trial-time 1m --budget 1", code=3)
    assert len(slurm.jobs) == 2 and tuning["spent_device_hours"] <= 1


@pytest.mark.slow
def test_random_sequences_double_no_trial_and_keep_the_budget():
    assert run_sequences(count=3, steps=2, random_seed=0, machine=TrialsOnce)["trials"] > 5


def test_what_cannot_fit_or_is_the_same_work_is_skipped_by_name(site):
    before = files_in(site.dir)
    sweeps = "--set 'batch_size=[1,2,64]' --set 'log_interval=[1,2]'"
    plan = tuned(site, f"tune {JOB} {sweeps} --dry-run")
    assert files_in(site.dir) == before and plan["verdict"] == "planned"
    tried = [each["settings"] for each in plan["candidates"] if each["number"]]
    assert [list(settings) for settings in tried] == [["batch_size"]] * 2
    reasons = [each["reason"] for each in plan["candidates"] if each["place"] == "skipped"]
    assert sum("which has 85 GB" in reason for reason in reasons) == 2
    assert sum("does the same work as" in reason for reason in reasons) == 2
    assert not any("--force" in reason or "bf16 at scale" in reason for reason in reasons)


@pytest.mark.slow
def test_pretraining_without_a_sweep_tries_the_best_layouts(site):
    job = "-w pretrain_llama3.1_70b -d bf16 --scale 64"
    [auto], [default] = site.plan(f"{job} --set layout=auto"), site.plan(job)
    candidates = tuned(site, f"tune {job} --dry-run")["candidates"]
    lines = [each["submit"].removeprefix("llmb-run submit") for each in candidates]
    params = [site.plan(line)[0]["params"] for line in lines]
    assert len(auto["layouts"]) == 4
    for layout, tried in zip(auto["layouts"], params, strict=False):
        assert layout["params"].items() <= tried.items()
    assert {each["global_batch_size"] for each in params} == {auto["params"]["global_batch_size"]}
    names = auto["layouts"][0]["params"]
    assert any(all(each[name] == default["params"][name] for name in names) for each in params)


@pytest.mark.slow
def test_trials_are_no_benchmarks(site, slurm):
    tuning = tuned(site)
    assert len(json.loads(site.call("jobs --json").out)) == 8
    assert json.loads(site.call("report --json").out)["configurations"] == []
    assert (
        len(json.loads(site.call(f"report --json --tag {tuning['id']}").out)["configurations"]) == 3
    )
    assert "submitted nothing" in site.call("submit --resume", code=1).err
    same = " ".join(f"--set {n}={v}" for n, v in slurm.records[0]["overrides"].items())
    assert len(site.plan(f"{JOB} --env MODE=a {same} --resume")) == 1


@pytest.mark.slow
def test_a_secret_is_stored_nowhere_and_read_afresh(site, slurm):
    tuning = tuned(site, f"{TUNE} --env MY_TOKEN={SECRET} --budget 2.1 --trial-time 15m", code=3)
    assert "needs the secret MY_TOKEN" in site.call("tune --resume", code=1).err
    tuning = tuned(site, "tune --resume --budget 9", env={"MY_TOKEN": SECRET})
    assert "MY_TOKEN=$MY_TOKEN" in shlex.split(tuning["submit"])
    assert slurm.jobs[-1].env["MY_TOKEN"] == SECRET
    assert SECRET not in repr((tuning, files_in(site.dir)))


@pytest.mark.slow
def test_a_resume_refuses_trials_that_would_not_compare(site, slurm):
    tuned(site, f"{TUNE} --budget 2.1 --trial-time 15m", code=3)
    for more, words in [
        ("--set seq_len=4096", "seq_len would change"),
        ("--steps 3", "--steps would change"),
        ("--slurm-arg partition=other", "partition has changed"),
        (f"{JOB} --sweep-env MODE=a,b", "None of your tunings"),
    ]:
        assert words in site.call(f"tune --resume --budget 50 {more}", code=1).err
    [path] = site.dir.glob(".llmb/tunings/*/*.json")
    path.write_text(path.read_text().replace('"trial_time_s"', '"lost"'))
    assert f"{path} is damaged" in site.call("tune --resume", code=1).err
    assert len(slurm.jobs) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "one workload and one scale"),
        ("--resume", "no tuning in this install"),
        ("-w pretrain_llama3.1 -d bf16 --scale 512", "one size"),
        ("-w pretrain_llama3.1_8b --scale 8", "Give -d one of"),
        ("-w microbenchmark_nodes --scale 8", "training loop"),
        ("-w finetune_granite_tiny -d bf16 --scale 1", "needs two candidates"),
        (f"{JOB} --set 'batch_sise=[1,2]'", "Did you mean 'batch_size'"),
        (f"{JOB} --set 'batch_size=[1,2,x]'", "whole number"),
        (f"{JOB} --sweep-env MY_TOKEN=a,b", "is secret"),
        (f"{JOB} --set 'seed={list(range(201))}'", "201 combinations"),
        (f"{JOB} --sweep-env X=a,b --budget 0.1", "Raise --budget"),
        (f"{JOB} --sweep-env X=a,b --budget nan", "above zero"),
        (f"{JOB} --sweep-env X=a,b --trial-time soon", "--trial-time must be"),
        (f"{JOB} --sweep-env X=a,b --env SBATCH_TIMELIMIT=600", "override the trials' limit"),
    ],
)
def test_refusals(site, line, words):
    before = files_in(site.dir)
    assert words in site.call(f"tune {line}", code=1).err
    assert files_in(site.dir) == before


def test_from_python(site):
    install = api.open_install(site.dir)
    job = {"dtype": "bf16", "scale": 8, "sweep_env": {"MODE": list(RATES)}}
    assert install.tune("pretrain_llama3.1_8b", **job, dry_run=True).verdict == "planned"
    tuning = install.tune("pretrain_llama3.1_8b", **job, budget=20)
    assert tuning.candidates[0].settings == {"MODE": "b"}
    assert install.tune(resume=True) == tuning
    assert len(install.plan("pretrain_llama3.1_8b", **job).jobs) == 3
