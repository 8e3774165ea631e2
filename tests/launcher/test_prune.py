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

from llmb_run.accept.record import AcceptanceAttempt, AcceptanceRequest
from llmb_run.accept.schedule import Targets
from llmb_run.cli.commands import prune as command
from llmb_run.runs import artifacts
from llmb_run.runs.attempts import claim_next_attempt
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.tags import new_acceptance_tag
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


def test_a_job_that_ended_recently_is_not_old(site):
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
        ("RUNNING", "forgotten", "has no recorded end"),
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


def test_a_model_is_kept_while_another_job_or_the_config_refers_to_it(site, tmp_path):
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
    assert kept[jobs[1].id, "models"] == f"job {reader.id} (PENDING) refers to it"
    site.slurm.end(reader, "COMPLETED")
    site.install.config.write_text(config)
    assert reasons(site.prune())[jobs[1].id, "models"] == f"the recent job {reader.id} refers to it"
    site.grow_old()
    assert reasons(site.prune()).keys() == {(jobs[6].id, "models")}


def held(site, flags="", **options):
    """The reason for each job's model that stays, by the job's id."""
    outcome = json.loads(site.call(f"prune --json {flags}", **options).out)
    return {job: why for (job, kind), why in reasons(outcome).items() if kind == "models"}


def make_adapter(site, job, base):
    config = {"base_model_name_or_path": str(base)}
    site.install.write(job.run_dir / "model/adapter_config.json", json.dumps(config))


def test_a_model_in_nightly_use_stays_whatever_the_filters_and_the_age(site):
    base, unused = site.job(flags="--tag old"), site.job(flags="--tag old")
    site.grow_old()
    nightly = site.job(flags=f"--tag nightly --env BASE={base.run_dir}/model")
    for name in ("model", "random_base", "checkpoints"):
        shutil.rmtree(nightly.run_dir / name)
    site.call("jobs")
    site.slurm.purge()
    site.slurm.sleep(2 * 86_400)
    for flags in ("", "--tag old", "--older-than 1h --delete"):
        assert held(site, flags) == {base.id: f"the recent job {nightly.id} refers to it"}
    assert (base.run_dir / "model").exists() and not (unused.run_dir / "model").exists()
    site.slurm.sleep(AGE_S)
    assert held(site, "--delete") == {} and not (base.run_dir / "model").exists()


def test_every_spelling_keeps_the_model_that_it_means_and_no_other(site, tmp_path):
    meant, other = site.job(), site.job()
    site.grow_old()
    run, model = meant.run_dir, meant.run_dir / "model"
    inside = model.relative_to(site.dir)
    (tmp_path / "the best").symlink_to(model)
    (tmp_path / "alias").symlink_to(site.dir)
    (tmp_path / "stale").symlink_to(f"/old/place/{inside}")
    (model / "out").symlink_to(tmp_path / "repo")
    os.utime(model, (0, 0))
    os.utime(model / "out", (0, 0), follow_symlinks=False)
    (tmp_path / "through").symlink_to(model / "out")
    site.install.write(tmp_path / "env.sh", f"export BASE={model}\n")
    site.install.write(tmp_path / "lora/adapter_config.json", json.dumps({"base": str(model)}))
    (tmp_path / "shelf").mkdir()
    (tmp_path / "shelf/a").symlink_to(model)
    config = site.install.config.read_text()

    def held_by(text):
        variables = json.dumps({"X": text, "N": "the best"})
        site.install.config.write_text(f"{config}environment: {variables}\n")
        return held(site, env={"HOME": str(tmp_path), "SHELF": str(tmp_path)})

    for text in (
        f"./{inside}/",
        "../the best",
        "~/the best",
        "$SHELF/$N",
        "${SHELF}/the best/model.safetensors",
        f"${{UNSET:-{tmp_path}}}/the best",
        f"$LLMB_INSTALL/{inside}",
        f"$UNSET/{run.name}/model",
        f"/in/a/container/{run.name}/model",
        f"{other.run_dir}/../{run.name}//model/.",
        f"{tmp_path}/alias/{inside}",
        f"/old/place/{inside}",
        f"{tmp_path}/stale",
        f"{tmp_path}/through",
        f"file://{tmp_path}/the%20best",
        f"--base '{tmp_path}/the best' --fast",
        f"--base {tmp_path}/the\\ best:x",
        '"$SHELF"/"the best"',
        f"[a,{model}]",
        f"It starts from {model}.",
        json.dumps({"base": str(model)}).replace("/", "\\/"),
        str(model).replace("/", "\\u002f"),
        str(run),
        f"{run.parent}/*1/mod*",
        f"{site.dir}/**/{run.name}/model/*.safetensors",
        f"{tmp_path}/env.sh",
        f"{tmp_path}/lora",
        f"{tmp_path}/shelf",
    ):
        assert held_by(text).keys() == {meant.id}, text
    for text in (str(run.parent), f"/old/{inside.parents[2]}", f"{run.parent}/000{{1,2}}/model"):
        assert held_by(text).keys() == {meant.id, other.id}, text
    for text in (f"{site.dir}:/mnt", "/", f"{run}/result.json", f"{run}0/model", "$A/$B", "*/*"):
        assert held_by(text) == {}, text


@pytest.mark.parametrize(
    "use",
    [
        "report -o {0}.json",
        "archive --output {0}.tar.zst",
        "compare --baseline {0}-copy",
        "report --baseline {0}-copy",
        "submit --baseline {0}-copy",
        "submit -f {0}.yaml",
    ],
)
def test_a_file_used_elsewhere_keeps_what_it_refers_to_until_it_is_deleted(site, tmp_path, use):
    base, unused = site.job(), site.job()
    site.job(flags=f"--env BASE={base.run_dir}/model")
    place = tmp_path / "else where/kept"
    site.install.write(f"{place}-copy", site.call("report --json").out)
    task = f"{{dtypes: bf16, scales: 1, overrides: {{env: {{BASE: {base.run_dir}/model}}}}}}"
    site.install.write(f"{place}.yaml", f"probe_echo_1b:\n  tasks:\n  - {task}\n")
    line = use.format(f"'{place}'")
    if line.startswith("submit"):
        before = files_in(site.dir)
        site.call(f"{line} --dry-run")
        assert files_in(site.dir) == before
    site.call(line, code=None)
    for job in site.slurm.live():
        site.slurm.end(job, "COMPLETED")
    site.grow_old()
    [(job_id, reason)] = held(site, "--delete").items()
    assert job_id == base.id and str(place) in reason
    assert not (unused.run_dir / "model").exists()
    for path in place.parent.iterdir():
        path.unlink()
    assert held(site) == {}


def test_a_baseline_in_a_workspace_that_is_gone_counts_while_its_use_is_recent(site, tmp_path):
    base = site.job()
    site.grow_old()
    entry = {"workload": "probe_echo", "model_size": "1b", "dtype": "bf16", "scale": 1}
    entry |= {"tokens_per_s": 1, "env": {"BASE": f"{base.run_dir}/model", "X": "hunter2/abc"}}
    path = site.install.write(tmp_path / "ci/b.json", json.dumps({"configurations": [entry]}))
    site.call(f"compare --baseline {path}", code=None)
    shutil.rmtree(path.parent)
    assert held(site).keys() == {base.id}
    [note] = site.dir.glob(".llmb/referrers/*")
    assert "hunter2" not in note.read_text()
    site.slurm.sleep(AGE_S)
    assert held(site) == {}


def test_files_in_the_install_count_unless_they_are_logs_or_listings(site, tmp_path):
    base = site.job()
    config = site.install.config.read_text()
    # Only this job's script has the path, since it came from the config of that day.
    site.install.config.write_text(f"{config}environment:\n  BASE: {base.run_dir}/model\n")
    site.job()
    site.install.config.write_text(config)
    site.call("archive --output ../a.tar.zst")
    archive = (tmp_path / "a.tar.zst").read_bytes()
    (tmp_path / "a.tar.zst").unlink()
    site.grow_old()
    for command_line in ("prune --json", "prune", "jobs --json", "history --format json"):
        site.install.write(f"{command_line}.json", site.call(command_line).out)
    site.install.write("installer.sh", b"#!/bin/sh\n\0\xff")
    assert held(site) == {}
    model = base.run_dir / "model"
    for name, content in {
        "gold": site.call("report --json").out,
        "old/2026.tar.zst": archive,
        "a/b/hand.json": json.dumps({"Configurations": [{"params": {"model": str(model)}}]}),
        "jobs/night.yaml": f"x: {{tasks: [{{model: {model}}}]}}\nx: {{}}\n",
        base.run_dir / "baseline.json": site.call("report --json").out,
        "nightly.sh": f"llmb-run submit --set model={model}\n",
        "keep/lora/adapter_config.json": json.dumps({"base_model_name_or_path": str(model)}),
        tmp_path / "repo/probe_new/metadata.yaml": f"params: {{model: {model}}}\n",
    }.items():
        path = site.install.write(name, content)
        assert path.name in held(site)[base.id]
        path.unlink()
    (base.run_dir.parent / "best").symlink_to(base.run_dir.name)
    assert "best refers to it" in site.call("prune --delete").out and has_all(base)


def test_a_referrer_that_cannot_be_read_keeps_every_model(site, tmp_path):
    old = site.job()
    site.grow_old()
    young = site.job()
    site.call("report -o ../gold.json")
    [note] = site.dir.glob(".llmb/referrers/*")
    batch = min(site.dir.glob(".llmb/batches/*/batch.json"))
    others = ("baseline.json", "a.tar.zst", ".llmb/tunings/0/t.json")
    adapter = young.run_dir / "model/adapter_config.json"
    for path in (tmp_path / "gold.json", note, batch, adapter, *map(site.dir.joinpath, others)):
        content = path.read_bytes() if path.exists() else None
        site.install.write(path, '{"config')
        result = site.call("prune --delete")
        assert str(path) in result.err and "may need it" in result.out
        assert (old.run_dir / "model").exists() and (old.run_dir / "checkpoints").exists()
        path.unlink() if content is None else path.write_bytes(content)
    assert held(site) == {}


def test_a_kept_result_keeps_its_whole_chain_and_a_chain_that_nothing_needs_goes(site):
    root, linked, middle, top, lone_base, lone = (site.job(flags=f"--tag t{n}") for n in range(6))
    # The older one refers to the newer, so one pass from the newest is not enough.
    (root.run_dir / "model/shard").symlink_to(linked.run_dir / "model/model.safetensors")
    (linked.run_dir / "model/shard").symlink_to("../checkpoints/step-5/progress.json")
    make_adapter(site, middle, f"../../{root.run_dir.name}/model")
    make_adapter(site, top, middle.run_dir / "model")
    make_adapter(site, lone, lone_base.run_dir / "model")
    site.grow_old()
    outcome = site.prune("--tag t0,t1,t2,t4,t5 --delete")
    expected = {(job.id, "models") for job in (root, linked, middle)}
    assert reasons(outcome).keys() == {*expected, (linked.id, "checkpoints")}
    assert "model/adapter_config.json refers to it" in reasons(outcome)[middle.id, "models"]
    assert not (lone_base.run_dir / "model").exists()
    assert held(site, "--delete") == {} and not list(site.dir.rglob("*.safetensors"))


def test_an_adapter_that_cannot_be_deleted_keeps_its_base(site):
    base, adapter = site.job(), site.job()
    make_adapter(site, adapter, base.run_dir / "model")
    site.grow_old()
    move_to_trash = artifacts.move_to_trash

    def busy(folder, kind):
        if folder.parent == adapter.run_dir:
            raise OSError(16, "Device is busy")
        return move_to_trash(folder, kind)

    with mock.patch.object(artifacts, "move_to_trash", busy):
        site.prune("--kind models --delete", code=2)
    assert has_all(base)


def test_what_can_be_resumed_keeps_its_inputs(site):
    tuned, earlier, batched, accepted = (site.job() for _ in range(4))
    for name, job in (("tune-1", earlier), ("tune-2", tuned)):
        candidates = [{"job": {"overrides": {"model": f"{job.run_dir}/model"}}}]
        site.install.write(f".llmb/tunings/0/{name}.json", json.dumps({"candidates": candidates}))
    failed = site.job("FAILED", f"--env BASE={batched.run_dir}/model")
    shutil.rmtree(failed.run_dir / "checkpoints")
    request = AcceptanceRequest(
        **dict.fromkeys(("started_at", "user", "scheduler", "gpu_type", "topology"), ""),
        **dict.fromkeys(("partition", "nodelist", "reservation", "retest_of", "cluster")),
        level="quick",
        duration_s=0,
        queue_time_s=0,
        nodes=[],
        unavailable={},
        peers_only=False,
        has_fabric=False,
        scope=Targets(1, []),
        devices=1,
        overrides={"dataset": f"{accepted.run_dir}/model"},
    )
    AcceptanceAttempt.create(site.dir, new_acceptance_tag(), request)
    site.grow_old()
    kept = held(site)
    assert kept.keys() == {tuned.id, batched.id, accepted.id}
    assert "tuning tune-2" in kept[tuned.id] and "(resumable)" in kept[batched.id]


def test_a_moved_install_keeps_what_its_old_paths_name_and_frees_the_rest(site, install):
    base, unused = site.job(), site.job()
    site.grow_old()
    site.job(flags=f"--env BASE={base.run_dir}/model")
    site.call("jobs")
    moved = install("moved")
    shutil.copytree(site.dir, moved.dir, symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(site.dir)
    moved.call("prune --delete")
    models = [moved.dir / job.run_dir.relative_to(site.dir) / "model" for job in (base, unused)]
    assert [path.exists() for path in models] == [True, False]


def test_nothing_is_deleted_through_a_link_at_any_level(site, tmp_path):
    job = site.job()
    site.upgrade()
    site.install.write(job.run_dir / ".pruned/models-left/w", "x")
    site.install.write(".llmb/code/.pruned/snapshots-left/w", "x")
    site.grow_old()
    levels = [job.run_dir / ".pruned", job.run_dir, *job.run_dir.parents[:4]]
    for number, level in enumerate([*levels, site.dir / ".llmb/code", site.dir / ".llmb"]):
        kinds = "checkpoints,models" if level in levels else "snapshots"
        outside = level.rename(tmp_path / f"outside-{number}")
        level.symlink_to(outside)
        before = files_in(outside)
        outcome = site.prune(f"--kind {kinds} --delete")
        assert outcome["items"] == [] and files_in(outside) == before
        assert all("reached by a link" in item["reason"] for item in outcome["kept"])
        assert len(outcome["kept"]) > 1
        level.unlink()
        outside.rename(level)


def test_a_run_that_is_moved_out_after_the_listing_stays(site, tmp_path):
    job = site.job()
    site.grow_old()
    between_listing_and_deleting(
        site, lambda: job.run_dir.symlink_to(job.run_dir.rename(tmp_path / "best"))
    )
    assert has_all(job)


def test_nothing_is_deleted_through_a_bind_mount(site, tmp_path, monkeypatch):
    whole, part, free = site.job(), site.job(), site.job()
    site.grow_old()
    # The format of proc_pid_mountinfo(5).
    mounts = (site.dir, whole.run_dir, f"{part.run_dir}/model/a\\040b")
    lines = [f"36 35 98:0 /data {place} rw - ext4 /dev/root rw\n" for place in mounts]
    monkeypatch.setattr(artifacts, "_MOUNT_TABLE", site.install.write("../mounts", "".join(lines)))
    kept = held(site, "--delete")
    assert kept.keys() == {whole.id, part.id} and "a b is on another file system" in kept[part.id]
    assert has_all(whole) and not (free.run_dir / "model").exists()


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
    reason = reasons(site.prune())[theirs.id, "models"]
    assert reason == "it belongs to alice; --all-users includes it"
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


def test_a_checkpoint_that_could_not_be_moved_can_still_be_resumed(site):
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
    assert "within the last hour" in site.call("prune --older-than 1min --delete").out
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
