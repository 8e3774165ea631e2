"""No job is lost, hidden or doubled, on a simulated Slurm with scripted faults."""

import json
import shutil
import threading
import time

import pytest

from llmb_run import api
from llmb_run.runs import attempts
from llmb_run.runs.store import Store
from llmb_run.schedulers.base import NodePool, scheduler_class
from support.exactly_once import StagesOnce, run_sequences
from support.install import Install
from support.recipes import echo_recipe, recipe
from support.simulated_slurm import COLLEAGUE, OWNER, Killed, SimulatedSlurm, files_in
from support.tuning import nodes_in

ECHO = "submit -w probe_echo_1b --scale 1"

pytestmark = pytest.mark.slow


@pytest.fixture
def slurm():
    with SimulatedSlurm().installed() as simulated:
        yield simulated


@pytest.fixture
def site(install, tmp_path, slurm):
    repo = tmp_path / "repo"
    recipe(repo, "pretrain_x")
    settings = {"slurm": {"gpu_partition": "gpu"}, "llmb_install": ".", "gpus_per_node": 1}
    return install(**settings, **echo_recipe(repo))


def listed(site):
    return json.loads(site.call("jobs --json").out)


def states(site):
    return {job["job_id"]: job["state"] for job in listed(site)}


@pytest.mark.long
def test_random_sequences_lose_hide_and_double_nothing():
    totals = run_sequences(count=25, steps=30, random_seed=0)
    assert totals["sequences"] >= 25 and totals["jobs in Slurm"] > 100


@pytest.mark.long
def test_random_acceptances_double_no_job():
    totals = run_sequences(count=12, steps=3, random_seed=0, machine=StagesOnce)
    assert totals["acceptances"] >= 12 and totals["second launchers"] >= 3


@pytest.mark.parametrize("line", [ECHO, "submit -w pretrain_x_1b --scale 1"])
def test_resuming_under_a_submit_limit_sends_every_job(site, slurm, line):
    slurm.faults = [None, None, "limit"]
    site.call(f"{line} -r 10", code=2)
    for sent in (2, 4, 6):
        slurm.faults = [None, None, "limit"]
        assert f"{sent} of 10 jobs are done" in site.call("submit --resume", code=2).out
    site.call("submit --resume")
    assert "10 of 10 jobs are done" in site.call("submit --resume").out
    assert len(slurm.live()) == len(listed(site)) == 10


def test_a_released_batch_whose_links_share_a_directory(site, slurm):
    slurm.faults = [None, "limit"]
    site.call(f"{ECHO} --set 'cpus_per_node=[1,2]' -r 2", code=2)
    shutil.rmtree(site.dir / ".llmb/ledger")
    [run_dir] = site.dir.glob("workloads/*/experiments/*/*")
    record = json.loads((run_dir / "run.json").read_text())
    del record["batch"], record["batch_job"]
    (run_dir / "run.json").write_text(json.dumps(record))
    [batch] = (site.dir / ".llmb/batches").iterdir()
    for identity in json.loads((batch / "batch.json").read_text())["jobs"]:
        (batch / f"{identity}.7").symlink_to(run_dir)
    assert "1 of 4 jobs are done" in site.call("submit --resume").out
    assert len(listed(site)) == 4
    assert sum("--cpus-per-task=2" in job.script for job in slurm.live()) == 2


def test_a_job_that_was_not_seen_once_is_seen_again(site, slurm):
    site.call(ECHO)
    slurm.is_blind = True
    assert states(site) == {"2000": "PURGED"}
    slurm.is_blind = False
    assert [(job["state"], job["result"]) for job in listed(site)] == [("PENDING", None)]
    assert "1 of 1 jobs are done" in site.call("submit --resume").out
    slurm.end(slurm.jobs[0], "COMPLETED")
    assert listed(site)[0]["result"]["valid"]


def test_a_purge_that_the_release_stored_is_not_believed(site, slurm):
    site.call(ECHO)
    stored = {"schema_version": 1, "status": {"state": "PURGED", "job_id": "2000"}}
    (slurm.jobs[0].run_dir / "state.json").write_text(json.dumps(stored))
    assert states(site) == {"2000": "PENDING"}


@pytest.mark.parametrize(("who", "why"), [("colleague", "PrivateData"), ("elsewhere", "head:6817")])
def test_who_cannot_see_a_job_neither_ends_nor_replaces_it(site, slurm, who, why):
    slurm.private = True
    site.call(ECHO)
    slurm.uid = COLLEAGUE if who == "colleague" else OWNER
    slurm.is_elsewhere = who == "elsewhere"
    before = files_in(site.dir)
    assert states(site) == {"2000": "UNKNOWN"}
    for line in ("jobs", f"{ECHO} --resume", "jobs resume 2000", "jobs cancel 2000"):
        assert why in site.call(line, code=0 if line == "jobs" else 2).err
    assert files_in(site.dir) == before and len(slurm.live()) == len(slurm.jobs) == 1


def test_a_job_that_is_really_gone_is_sent_again(site, slurm):
    slurm.accounting = False
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "CANCELLED")
    slurm.purge()
    site.call("submit --resume")
    assert states(site) == {"2000": "PURGED", "2001": "PENDING"}


@pytest.mark.parametrize("line", [ECHO, "submit -w pretrain_x_1b --scale 1"])
@pytest.mark.parametrize("change", [{"name": "a|b\nc"}, {"workdir": "/elsewhere"}])
def test_a_job_is_followed_under_another_name_or_directory(site, slurm, line, change):
    site.call(line)
    vars(slurm.jobs[0]).update(change)
    assert states(site) == {"2000": "PENDING"}


def test_a_job_is_followed_whatever_the_controllers_clock_says(site, slurm):
    slurm.skew_s = -250
    slurm.faults = ["timeout_taken"]
    site.call(ECHO)
    assert states(site) == {"2000": "PENDING"} and len(slurm.jobs) == 1


def test_a_failed_job_that_is_requeued_by_hand_is_live_again(site, slurm):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "FAILED")
    assert states(site) == {"2000": "FAILED"}
    slurm.jobs[0].state = "PENDING"
    assert "1 of 1 jobs are done" in site.call("submit --resume").out
    slurm.end(slurm.jobs[0], "COMPLETED")
    assert listed(site)[0]["result"]["valid"]


def test_a_failure_keeps_the_controllers_word_once_it_has_forgotten(site, slurm):
    slurm.accounting = False
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "OUT_OF_MEMORY")
    assert states(site) == {"2000": "OUT_OF_MEMORY"}
    slurm.purge()
    assert states(site) == {"2000": "OUT_OF_MEMORY"}
    slurm.is_down = True
    assert site.call("jobs").err == ""  # it is not asked about again


@pytest.mark.parametrize(
    "fault", ["ctrl_c_with_no_contact", "ctrl_c_twice_lost", "kill_lost", "timeout_lost_then_down"]
)
def test_a_resume_that_never_arrives_leaves_the_failed_job_in_view(site, slurm, fault):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "FAILED")
    before = listed(site)
    slurm.faults = [fault]
    try:
        assert site.call("jobs resume 2000", code=None).code in (2, 130)
    except Killed:
        assert fault == "kill_lost"
    slurm.is_down = False
    slurm.sleep(20)
    assert listed(site) == before
    site.call("jobs resume 2000")
    assert states(site) == {"2001": "PENDING"}


def test_a_job_that_has_been_replaced_is_not_resumed_too(site, slurm):
    site.call(f"{ECHO} -r 2")
    slurm.end(slurm.jobs[0], "FAILED")
    site.call("submit --resume")
    assert "job 2002 is PENDING" in site.call("jobs resume 2000", code=1).err
    slurm.end(slurm.jobs[2], "FAILED")
    site.call("jobs resume 2000")
    assert "2 of 2 jobs are done" in site.call("submit --resume").out


def test_a_reused_directory_is_not_tied_to_the_old_job(site, slurm):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "CANCELLED")
    for name in ("workloads", ".llmb"):
        shutil.rmtree(site.dir / name)
    slurm.faults = ["timeout_lost", "timeout_taken"]
    assert "Submitted job 2001" in site.call(ECHO).out
    assert slurm.jobs[0].run_dir == slurm.jobs[1].run_dir
    assert "1 of 1 jobs are done" in site.call("submit --resume").out


def test_a_deleted_runs_live_job_is_named_and_its_directory_is_left_to_it(site, slurm):
    site.call(f"{ECHO} -r 2")
    slurm.end(slurm.jobs[0], "COMPLETED")
    shutil.rmtree(site.dir / "workloads")
    assert "Job 2001 (probe_echo_1b" in site.call("submit --resume", code=2).err
    assert [job.run_dir.name for job in slurm.live()] == ["0002", "0003"]
    slurm.end(slurm.jobs[1], "CANCELLED")
    site.call("submit --resume")
    assert len(slurm.live()) == len(listed(site)) == 2


@pytest.mark.parametrize("selection", ["submit", f"{ECHO} -r 3"])
def test_flags_of_a_resume_are_applied_and_kept(site, slurm, selection):
    site.call(f"{ECHO} -r 3")
    slurm.end(slurm.jobs[0], "TIMEOUT")
    slurm.end(slurm.jobs[1], "TIMEOUT")
    env = "--env NCCL_DEBUG=INFO" if selection == "submit" else ""
    slurm.faults = [None, "limit"]
    site.call(f"{selection} --resume --set time_limit=2h --exclude n9 {env}", code=2)
    assert "2 of 3 jobs are done" in site.call("submit --resume").out
    assert len(slurm.live()) == 3
    for job in slurm.jobs[3:]:
        assert "--time=02:00:00" in job.script and "--exclude=n9" in job.script
        assert ("NCCL_DEBUG=INFO" in job.script) == bool(env)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("submit --resume -r 2", "-r would change"),
        ("submit --resume --proxy", "--proxy"),
        ("submit --resume --set 'memory=[1G,2G]'", "A sweep"),
        ("submit --resume --set no_such=1", "no_such"),
        ("jobs resume 2000 --env NCCL_DEBUG=INFO", "not NCCL_DEBUG"),
    ],
)
def test_flags_that_a_resume_cannot_apply_are_refused(site, slurm, line, named):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "TIMEOUT")
    assert named in site.call(line, code=1).err
    assert slurm.live() == []


def test_a_resume_reads_secrets_afresh_and_only_for_what_it_sends(site, slurm):
    proxy = "http://me:made-up-word@proxy.invalid"
    site.call(f"{ECHO} --env https_proxy={proxy}")
    site.call("submit --resume")
    slurm.end(slurm.jobs[0], "FAILED")
    site.call("submit --resume", env={"https_proxy": proxy})
    assert slurm.jobs[1].env["https_proxy"] == proxy


def test_each_named_job_is_counted_in_its_own_batch(site, slurm):
    site.call(ECHO)
    site.call("submit -w probe_echo_1b --scale 2")
    assert "2 of 2 jobs are done" in site.call(f"{ECHO},2 --resume").out
    assert len(slurm.jobs) == 2


def test_a_resume_of_fewer_repeats_does_not_shrink_the_batch(site, slurm):
    slurm.faults = ["limit"]
    site.call(f"{ECHO} -r 4", code=2)
    assert "-r 4" in site.call(f"{ECHO} --resume").err
    assert "1 of 4 jobs are done" in site.call("submit --resume").out


def test_each_user_resumes_their_own_last_batch(site, slurm):
    slurm.faults = [None, "limit"]
    site.call(f"{ECHO} -r 2", code=2)
    slurm.uid = COLLEAGUE
    assert "name its jobs" in site.call("submit --resume", code=1).err
    site.call(ECHO)
    slurm.uid = OWNER
    assert "1 of 2 jobs are done" in site.call("submit --resume").out


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_install_does_not_write_to_the_original(
    site, slurm, tmp_path, how, is_absolute
):
    if is_absolute:
        config = site.config.read_text()
        site.config.write_text(config.replace("llmb_install: .", f"llmb_install: {site.dir}"))
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "FAILED")
    other = Install(tmp_path / "other")
    shutil.rmtree(other.dir)
    how(site.dir, other.dir, **{"symlinks": True} if how is shutil.copytree else {})
    before = files_in(site.dir)
    assert "copied or moved" in other.call("jobs resume 2000", code=1).err
    assert ("Set llmb_install" in other.call("submit --resume").err) == is_absolute
    assert str(site.dir) not in slurm.jobs[1].script and files_in(site.dir) == before


def test_an_install_that_is_reached_through_a_link_is_no_copy(site, slurm, tmp_path):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "FAILED")
    site.dir.rename(tmp_path / "moved")
    site.dir.symlink_to(tmp_path / "moved")
    site.call("jobs resume 2000")
    site.call("jobs cancel 2001")


@pytest.mark.parametrize("content", ["", "[]", '{"schema_version": 1, "job_id": 5}'])
@pytest.mark.parametrize("name", ["exit.json", "state.json"])
def test_a_damaged_exit_or_state_file_hides_nothing(site, slurm, name, content):
    site.call(f"{ECHO} -r 2")
    for job in slurm.jobs:
        slurm.end(job, "COMPLETED")
    (slurm.jobs[1].run_dir / name).write_text(content)
    assert ("exit.json" in site.call("jobs").err) == (name == "exit.json")
    assert states(site) == {"2000": "COMPLETED", "2001": "COMPLETED"}


def test_a_later_releases_state_and_batch_are_left_as_they_are(site, slurm):
    site.call(ECHO)
    slurm.end(slurm.jobs[0], "FAILED")
    later = [slurm.jobs[0].run_dir / "state.json", *site.dir.glob(".llmb/batches/*/batch.json")]
    for path in later:
        path.write_text('{"schema_version": 2}')
    site.call("jobs refresh 2000")
    for line in ("submit --resume", f"{ECHO} --resume"):
        slurm.uid = site.dir.stat().st_uid
        assert "later llmb-run" in site.call(line, code=1).err
    assert {path.read_text() for path in later} == {'{"schema_version": 2}'}


def test_a_run_that_cannot_be_read_or_followed_is_named_and_not_replaced(site, slurm):
    site.call(f"{ECHO} -r 3")
    first, second = (job.run_dir / "run.json" for job in slurm.jobs[:2])
    first.write_text("{")
    second.write_text(second.read_text().replace('"scheduler": "slurm"', '"scheduler": "pbs"'))
    assert states(site) == {"2002": "PENDING"}
    answer = site.call("submit --resume", code=2)
    assert "1 of 3 jobs are done" in answer.out and len(slurm.jobs) == 3
    assert str(first) in answer.err and "'pbs'" in answer.err


def test_a_launcher_that_waits_long_for_the_scheduler_is_not_taken_for_dead(site, slurm):
    slurm.faults = ["kill_lost"]
    with pytest.raises(Killed):
        site.call(ECHO)
    [run] = Store(site.dir).load(pytest.fail).runs
    run.save(submitted_at=time.time() - 100)
    assert listed(site) == []
    with attempts.sending(run):
        threading.Event().wait(2.5)
        assert [job["state"] for job in listed(site)] == ["SUBMITTING"]


def test_a_resume_waits_for_a_job_that_is_being_cancelled(site, slurm, monkeypatch):
    site.call(ECHO)
    site.call("jobs cancel 2000")
    slurm.jobs[0].state = "RUNNING"  # saving its checkpoint
    assert "still RUNNING" in site.call("submit --resume", code=2).err
    monkeypatch.setattr(time, "sleep", lambda seconds: slurm.end(slurm.jobs[0], "CANCELLED"))
    site.call("submit --resume")
    assert states(site) == {"2000": "CANCELLED", "2001": "PENDING"}


@pytest.fixture
def three_nodes(install, slurm, monkeypatch):
    """An install whose `accept` starts with one job on each of three nodes."""
    pool = NodePool("gpu", ["n1", "n2", "n3"])
    monkeypatch.setattr(scheduler_class("slurm"), "node_pool", lambda *_: pool)
    image = {"image": "example/torch:1", "runtime": "pyxis"}
    site = install("nodes", gpu_type="h100", slurm={"gpu_partition": "gpu"}, container=image)
    return api.open_install(site.dir)


def on_each_pause(monkeypatch, slurm, action):
    """Apply the action to the oldest live job whenever the launcher sleeps."""

    def sleep(seconds):
        slurm.sleep(10 * seconds)
        for job in slurm.live()[:1]:
            action(job)

    monkeypatch.setattr(time, "sleep", sleep)


def nodes_sent_to(slurm):
    return sorted(node for job in slurm.jobs for node in nodes_in(job.script, "nodelist"))


@pytest.mark.parametrize("fault", ["limit", "timeout_taken", "timeout_lost", "kill_taken"])
def test_accept_sends_each_job_once(three_nodes, slurm, monkeypatch, fault):
    on_each_pause(monkeypatch, slurm, lambda job: slurm.end(job, "NODE_FAIL"))
    slurm.faults = [None, fault]
    try:
        acceptance = three_nodes.accept(level="quick")
    except Killed:
        acceptance = three_nodes.accept(resume=True)
    assert nodes_sent_to(slurm) == acceptance.nodes_with("fail") == ["n1", "n2", "n3"]


def test_accept_does_not_double_a_queued_job_whose_directory_is_gone(three_nodes, slurm):
    slurm.faults = [None, None, "ctrl_c"]
    with pytest.raises(KeyboardInterrupt):
        three_nodes.accept(level="quick")
    shutil.rmtree(slurm.jobs[0].run_dir)
    with pytest.raises(api.SystemFailure, match="its directory is gone"):
        three_nodes.accept(resume=True)
    assert nodes_sent_to(slurm) == ["n1", "n2", "n3"]


def test_accept_stops_at_a_cancelled_job_and_resends_only_that(three_nodes, slurm, monkeypatch):
    on_each_pause(monkeypatch, slurm, lambda job: slurm.end(slurm.jobs[0], "CANCELLED"))
    with pytest.raises(api.SystemFailure, match="was cancelled"):
        three_nodes.accept(level="quick")
    on_each_pause(monkeypatch, slurm, lambda job: slurm.end(job, "NODE_FAIL"))
    three_nodes.accept(resume=True)
    assert nodes_sent_to(slurm) == ["n1", "n1", "n2", "n3"]


def test_accept_gives_up_on_hung_jobs_and_does_not_resend_them(three_nodes, slurm, monkeypatch):
    on_each_pause(monkeypatch, slurm, slurm.start)
    acceptance = three_nodes.accept(level="quick")
    assert ["timed out after" in finding.message for finding in acceptance.findings] == [True] * 3
    assert [job.state for job in slurm.jobs] == ["CANCELLED"] * 3


def test_accept_leaves_a_node_untested_if_its_job_is_refused(three_nodes, slurm, monkeypatch):
    on_each_pause(monkeypatch, slurm, lambda job: slurm.end(job, "NODE_FAIL"))
    slurm.faults = [None, "refusal"]
    acceptance = three_nodes.accept(level="quick")
    assert nodes_sent_to(slurm) == ["n1", "n3"]
    assert acceptance.nodes["n2"] == "untested" and "refused" in acceptance.reasons["n2"]
