"""`prune` frees what is old and loses nothing else, on a simulated Slurm."""

import io
import json
import os
import shutil
import tarfile
import time
from pathlib import Path
from unittest import mock

import pytest
import zstandard

from llmb_run.cli.commands import prune as command
from llmb_run.runs import artifacts
from llmb_run.runs.attempts import claim_next_attempt
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from support.recipes import echo_recipe, end_run, new_run
from support.simulated_slurm import Killed, SimulatedSlurm, files_in

pytestmark = pytest.mark.slow

ECHO = "submit -w probe_echo_1b --scale 1"
AGE_S = 40 * 86_400
LARGE = {
    "checkpoints/step-5/__0_0.distcp": 3000,
    "checkpoints/step-5/progress.json": 20,
    "model/model.safetensors": 500,
    "random_base/model.safetensors": 40,
    "torch_profile/rank0.pt.trace.json": 70,
    "nsys_profile/n1-77.nsys-rep": 8,
}
SMALL = ("torch_profile/rank0.summary.json", "notes.txt")


class Site:
    """An install whose clock starts 40 days ago."""

    def __init__(self, install, slurm, repo):
        self.install, self.slurm, self.repo = install, slurm, repo
        self.dir, self.call = install.dir, install.call
        slurm.sleep(-AGE_S)

    def job(self, state="COMPLETED", flags=""):
        self.call(f"{ECHO} {flags}")
        job = self.slurm.jobs[-1]
        for name, size in (LARGE | dict.fromkeys(SMALL, 1)).items():
            self.install.write(job.run_dir / name, "x" * size)
        if state == "RUNNING":
            self.slurm.start(job)
        elif state != "PENDING":
            self.slurm.end(job, state)
        return job

    def upgrade(self):
        """Later jobs get another snapshot."""
        with (self.repo / "probe_echo/train.py").open("a") as script:
            script.write("# changed\n")

    def grow_old(self):
        self.call("jobs")
        self.slurm.purge()
        for path in self.dir.rglob("*"):
            os.utime(path, (time.time(), time.time()), follow_symlinks=False)
        self.slurm.sleep(AGE_S)

    def prune(self, flags="--delete", code=0):
        return json.loads(self.call(f"prune --json {flags}", code=code).out)

    def snapshots(self):
        return sorted(self.dir.glob(".llmb/code/[!.]*"))


@pytest.fixture
def site(install, tmp_path):
    repo = tmp_path / "repo"
    settings = {"slurm": {"gpu_partition": "gpu"}, "llmb_install": ".", "gpus_per_node": 1}
    with SimulatedSlurm(private=True).installed() as slurm:
        slurm.uid = os.geteuid()
        yield Site(install(**settings, **echo_recipe(repo)), slurm, repo)


def has_all(job):
    return all((job.run_dir / name).exists() for name in LARGE)


def reasons(outcome):
    return {(item["job_id"], item["kind"]): item["reason"] for item in outcome["kept"]}


def results_of(site, name):
    """The report, the gate's answer and an archive's files."""
    report = json.loads(site.call("report --json").out) | {"generated_at": None}
    verdicts = site.call("compare --baseline base.json --json", code=None).out
    site.call(f"archive --output ../{name}.tar.zst")
    with zstandard.open(site.dir.parent / f"{name}.tar.zst") as stream:
        packed = io.BytesIO(stream.read())
    with tarfile.open(fileobj=packed) as tar:
        files = {item.name.partition("/")[2]: tar.extractfile(item).read() for item in tar}
    return report, verdicts, files


def test_it_lists_then_deletes_what_is_old_and_changes_no_result(site):
    done, failed = site.job(), site.job("FAILED")
    site.upgrade()
    site.grow_old()
    young = site.job()
    site.call("report -o base.json")
    results = results_of(site, "before")
    before = files_in(site.dir)
    assert "Nothing was deleted. --delete frees 7.3 kB in 6 item(s)." in site.call("prune").out
    listed = site.prune("")
    assert site.prune("--older-than 41d --delete")["items"] == []
    assert files_in(site.dir) == before
    sizes = {item["kind"]: item["bytes"] for item in listed["items"] if item["job_id"] == done.id}
    assert sizes == {"checkpoints": 3020, "models": 540, "traces": 78}
    assert [item["job_id"] for item in listed["items"] if item["ends_resume"]] == [failed.id]
    assert reasons(listed) == {(None, "snapshots"): f"job {failed.id} (resumable) needs it"}

    assert site.prune()["items"] == listed["items"]
    gone = {job.run_dir / name for job in (done, failed) for name in LARGE}
    assert before.keys() - files_in(site.dir).keys() == gone
    [snapshot] = site.prune()["items"]  # no job can be resumed on it any more
    assert snapshot["paths"][0] in done.script
    [left] = site.snapshots()
    assert str(left) in young.script and has_all(young)
    assert results_of(site, "after") == results
    assert "Nothing older than 30d" in site.call("prune --delete").out


def test_kinds_filters_and_bad_input(site):
    tagged, other = site.job(flags="--tag sweep"), site.job()
    site.grow_old()
    [item] = site.prune("--tag sweep --kind traces --delete")["items"]
    assert (item["job_id"], item["kind"]) == (tagged.id, "traces")
    assert [item["kind"] for item in site.prune("--tag sweep")["items"]] == [
        "checkpoints",
        "models",
    ]
    for flags, fix in {
        "--older-than 30": "Write 30s, 30min, 30h or 30d",
        "--older-than 0d": "longer than zero",
        "--older-than 3M": "Write 3min for minutes or 90d for months",
        "--older-than 3m": "Write 3min for minutes or 90d for months",
        "--kind model": "Did you mean",
        "--kind ''": "is empty",
        "--kind snapshots --tag sweep": "without filters",
    }.items():
        assert fix in site.call(f"prune --delete {flags}", code=1).err
    assert has_all(other)


def test_a_job_that_ended_lately_is_not_old(site):
    job = site.job("RUNNING")
    site.grow_old()
    site.slurm.end(job, "COMPLETED")
    assert site.prune("--kind checkpoints,models,traces")["items"] == []


@pytest.mark.parametrize(
    ("state", "trouble", "reason"),
    [
        ("PENDING", None, "is PENDING"),
        ("RUNNING", None, "is RUNNING"),
        ("RUNNING", "controller down", "may not have ended"),
        ("RUNNING", "another cluster", "may not have ended"),
        ("RUNNING", "forgotten", "never seen to end"),
        ("FAILED", "still in the controller", "can still be requeued"),
    ],
)
def test_a_job_that_may_be_live_keeps_everything(site, state, trouble, reason):
    job = site.job(state)
    site.grow_old()
    slurm = site.slurm
    slurm.accounting = False
    slurm.is_down = trouble == "controller down"
    slurm.is_elsewhere = trouble == "another cluster"
    slurm.is_blind = trouble == "forgotten"
    job.is_purged = False
    outcome = site.prune("--delete --all-users")
    assert outcome["items"] == [] and has_all(job) and len(site.snapshots()) == 1
    assert reason in reasons(outcome)[job.id, "checkpoints"]


def test_a_job_in_doubt_or_with_no_directory_keeps_what_it_reads(site):
    first, second = site.job(), site.job()
    site.grow_old()
    deleted = site.job("RUNNING", f"--env BASE={first.run_dir}/model")
    shutil.rmtree(deleted.run_dir)
    site.slurm.faults = ["kill_taken"]
    with pytest.raises(Killed):
        site.call(f"{ECHO} --env BASE={second.run_dir}/model")
    site.slurm.is_down, site.slurm.accounting = True, False
    kept = reasons(site.prune())
    assert kept.keys() == {(first.id, "models"), (second.id, "models")}
    assert "directory deleted" in kept[first.id, "models"]
    assert "SUBMITTING" in kept[second.id, "models"]


def test_what_another_job_or_the_config_names_stays_until_it_does_not(site, tmp_path):
    jobs = [site.job() for _ in range(7)]
    site.grow_old()
    (tmp_path / "my link").symlink_to(jobs[1].run_dir / "model")
    site.install.write(tmp_path / "merged/config.json", "{}")
    (tmp_path / "merged/weights").symlink_to(jobs[2].run_dir / "model/model.safetensors")
    variables = [
        f"A=x:{jobs[0].run_dir}/checkpoints/step-5:y",
        f"B={tmp_path}/my link",
        f"C={tmp_path}/merged",
        f"D=../{jobs[3].run_dir.name}/model",
        f"E=/mounted/{jobs[4].run_dir.relative_to(site.dir)}",
    ]
    reader = site.job("PENDING", " ".join(f"--env '{text}'" for text in variables))
    config = site.install.config.read_text()
    site.install.config.write_text(f"{config}environment:\n  BASE: {jobs[5].run_dir}/model\n")
    site.slurm.faults = ["limit"]
    site.call(f"{ECHO} --env F={jobs[6].run_dir}/model", code=2)
    kept = reasons(site.prune("--kind checkpoints,models --delete"))
    assert kept.keys() == {
        *((jobs[number].id, "checkpoints") for number in (0, 4)),
        *((job.id, "models") for job in jobs[1:]),
    }
    assert kept[jobs[1].id, "models"] == f"job {reader.id} (PENDING) names it"
    site.slurm.end(reader, "COMPLETED")
    site.install.config.write_text(config)
    assert reasons(site.prune()).keys() == {(jobs[6].id, "models")}


def test_a_damaged_run_keeps_its_own_and_what_it_may_need(site):
    base, other = site.job(), site.job()
    site.upgrade()
    damaged = site.job("RUNNING", f"--env BASE={base.run_dir}/model")
    site.grow_old()
    (damaged.run_dir / "run.json").write_text("{")
    assert reasons(site.prune("")).keys() == {(base.id, "models"), (None, "snapshots")}
    for name in ("job.sbatch", "spec.json"):
        (damaged.run_dir / name).unlink()
    assert {item["kind"] for item in site.prune()["items"]} == {"traces"}
    assert has_all(damaged) and (other.run_dir / "model").exists() and len(site.snapshots()) == 2


def test_links_are_never_followed(site, tmp_path):
    linked, holding = site.job(), site.job()
    outside = tmp_path / "scratch"
    outside.mkdir()
    for name in ("checkpoints", "torch_profile", "model"):
        (linked.run_dir / name).rename(outside / name)
        (linked.run_dir / name).symlink_to(outside / name)
    (holding.run_dir / "checkpoints/step-9").symlink_to(outside / "checkpoints/step-5")
    site.grow_old()
    before = files_in(outside)
    kept = reasons(site.prune())
    assert kept[linked.id, "checkpoints"] == f"checkpoints is a link to {outside}/checkpoints"
    assert files_in(outside) == before and has_all(linked)
    assert not (holding.run_dir / "checkpoints").exists()


def test_a_copy_of_an_install_leaves_the_original_alone(site, tmp_path, install):
    done, live = site.job(), site.job("RUNNING")
    site.grow_old()
    before = files_in(site.dir)
    copy, view = install("copy"), install("view")
    shutil.copytree(site.dir, copy.dir, symlinks=True, dirs_exist_ok=True)
    copy.call("prune --delete")
    assert not (copy.dir / done.run_dir.relative_to(site.dir) / "model").exists()
    assert (copy.dir / live.run_dir.relative_to(site.dir) / "model").exists()
    shutil.copy(site.install.config, view.config)
    for name in ("workloads", ".llmb"):
        (view.dir / name).symlink_to(site.dir / name)
    assert "reached by a link" in view.call("prune --delete").out
    assert files_in(site.dir) == before


def test_other_users_runs_need_a_flag(site):
    theirs = site.job()
    Run.load(theirs.run_dir).save(user="alice")
    site.grow_old()
    assert reasons(site.prune())[theirs.id, "models"] == "it is alice's; --all-users takes it"
    assert has_all(theirs)
    assert len(site.prune("--all-users --delete")["items"]) == 3


def test_an_outside_recipe_loses_only_the_traces_in_its_own_folder(site, tmp_path):
    experiments = site.dir / "workloads/pretrain_x/experiments"
    folders = [experiments / "own/1", tmp_path / "elsewhere", *[experiments / "shared"] * 2]
    for folder in folders:
        end_run(new_run(site.install, 8, launcher_type="nemo", output_dir=str(folder)))
        for name in ("a/nsys_profile/p.nsys-rep", "a/checkpoints/iter_5/w", "log.out"):
            site.install.write(folder / name, "x")
    site.grow_old()
    before = files_in(tmp_path)
    [kept] = site.prune()["kept"]
    assert kept["paths"] == [str(folders[0] / "a/checkpoints")]
    assert before.keys() - files_in(tmp_path).keys() == {folders[0] / "a/nsys_profile/p.nsys-rep"}


def test_an_interrupted_prune_leaves_no_half_checkpoint_and_the_next_finishes(site):
    job = site.job("FAILED")
    site.job()
    site.grow_old()
    site.call("report -o base.json")
    results = results_of(site, "before")

    def killed_half_way(folder):
        next(Path(folder).rglob("*.distcp")).unlink()
        raise Killed

    with mock.patch("shutil.rmtree", killed_half_way), pytest.raises(Killed):
        site.prune()
    assert not list(job.run_dir.glob("checkpoints/*"))
    assert results_of(site, "after") == results
    assert "has deleted its checkpoints" in site.call(f"jobs resume {job.id}", code=1).err
    with mock.patch("shutil.rmtree", side_effect=OSError(5, "Input/output error")):
        assert "Input/output error" in site.prune(code=2)["failed"][0]["reason"]
    assert "left by an interrupted prune" in site.call("prune --older-than 99d --delete").out
    assert not [*site.dir.rglob("*.safetensors"), *site.dir.rglob("progress.json")]


def test_a_checkpoint_that_would_not_move_can_still_be_resumed(site):
    job = site.job("FAILED")
    site.grow_old()
    with mock.patch.object(artifacts, "move_to_trash", side_effect=OSError(16, "Device is busy")):
        assert len(site.prune("--kind checkpoints --delete", code=2)["failed"]) == 1
    site.call(f"jobs resume {job.id}")


def test_a_resume_says_if_its_checkpoint_was_removed_by_hand(site):
    kept, removed = site.job("FAILED"), site.job("FAILED")
    shutil.rmtree(removed.run_dir / "checkpoints")
    for job in (kept, removed):
        Run.load(job.run_dir).save(params={"checkpoint_interval": 5})
        assert ("from step 1" in site.call(f"jobs resume {job.id}").err) == (job is removed)


def between_listing_and_deleting(site, action):
    delete_listed = command.delete_listed

    def delayed(*arguments):
        action()
        return delete_listed(*arguments)

    with mock.patch.object(command, "delete_listed", delayed):
        return site.prune()


def test_what_comes_into_use_after_the_listing_stays(site):
    base = site.job()
    site.upgrade()
    resumed, claimed = site.job("FAILED"), site.job("FAILED")
    site.grow_old()

    def meanwhile():
        site.call(f"jobs resume {resumed.id}")
        claim_next_attempt(Run.load(claimed.run_dir))
        site.call(f"{ECHO} --env BASE={base.run_dir}/model")

    outcome = between_listing_and_deleting(site, meanwhile)
    assert has_all(resumed) and has_all(claimed) and (base.run_dir / "model").exists()
    assert [item["kind"] for item in outcome["items"]] == ["checkpoints", "traces", "snapshots"]
    assert not artifacts.pruning_note(Run.load(claimed.run_dir)).exists()


def test_a_snapshot_stays_for_a_submission_that_has_no_record_yet(site):
    site.job()
    site.grow_old()
    code = Snapshot(site.repo / "probe_echo", site.dir / ".llmb")
    move_to_trash = artifacts.move_to_trash

    def just_too_late(folder, kind):
        code.install()
        return move_to_trash(folder, kind)

    with mock.patch.object(artifacts, "move_to_trash", just_too_late):
        outcome = site.prune("--kind snapshots --delete")
    assert reasons(outcome) == {(None, "snapshots"): "a submission has just used it"}
    site.slurm.sleep(600)
    assert "within the hour" in site.call("prune --older-than 1min --delete").out
    assert site.snapshots() == [code.dir]


def test_resuming_says_what_is_gone_and_a_new_run_gets_its_snapshot_again(site):
    job = site.job("FAILED")
    site.grow_old()
    [snapshot] = site.snapshots()
    site.prune()
    refusal = site.call(f"jobs resume {job.id}", code=1).err
    assert "has deleted its checkpoints" in refusal and "from step 1" in refusal
    site.prune()
    assert site.snapshots() == []
    assert "has been deleted" in site.call(f"jobs resume {job.id}", code=1).err
    assert site.slurm.live() == []
    site.call("submit --resume")
    [again] = site.slurm.live()
    assert again.run_dir != job.run_dir and (snapshot / "workload/train.py").exists()
