"""State machines that submit, tune, resume, cancel and delete at random, with faults throughout.

The simulated Slurm is the oracle: it knows which jobs it has, whatever the records say.
"""

import contextlib
import itertools
import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support import folder_in_memory
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation
from support.install import Install
from support.recipes import echo_recipe, recipe
from support.simulated_slurm import COLLEAGUE, FAULTS, OWNER, Killed, SimulatedSlurm, files_in
from support.tuning import CRASH, WorkingSlurm, nodes_in

_FAULTS = st.lists(st.none() | st.sampled_from(FAULTS), max_size=4)
# What happens to the next trials of a tuning, or its launcher. None lets a trial pass.
_FATES = st.lists(
    st.sampled_from([None, CRASH, "NODE_FAIL", "RUNNING", KeyboardInterrupt, Killed]), max_size=5
)
_PICK = st.integers(0, 50)
_USERS = st.sampled_from([OWNER, OWNER, COLLEAGUE])
_LIVE = ("PENDING", "RUNNING")


class ExactlyOnce(RuleBasedStateMachine):
    """A job is known by its variables: BATCH numbers the `submit`, and VARIANT its two jobs."""

    def __init__(self, totals):
        super().__init__()
        self.totals = totals
        self.scope = contextlib.ExitStack()
        self.root = Path(self.scope.enter_context(tempfile.TemporaryDirectory()))
        recipe(self.root / "repo", "pretrain_x")
        repo = echo_recipe(self.root / "repo")
        site = {"slurm": {"gpu_partition": "gpu"}, "llmb_install": ".", "gpus_per_node": 1}
        self.site = Install(self.root / "install", **site, **repo)
        self.slurm = SimulatedSlurm()
        # By batch: the flags that select its jobs, and how many runs each of them should have.
        self.batches = []
        self.deleted = set()

    @initialize(accounting=st.booleans(), private=st.booleans(), renames=st.booleans())
    def set_up(self, accounting, private, renames):
        self.slurm = SimulatedSlurm(accounting, private, renames)

    def call(self, line, faults=(), user=OWNER, site=None):
        self.slurm.faults, self.slurm.uid = list(faults), user
        self.totals[
            " ".join(line.split()[:2] if line.startswith("jobs") else line.split()[:1])
        ] += 1
        try:
            with self.slurm.installed():
                return (site or self.site).call(line, code=None)
        except Killed:
            return None
        finally:
            self.slurm.faults, self.slurm.uid, self.slurm.is_down = [], OWNER, False

    def listed(self, user=OWNER):
        answer = self.call("jobs --json", user=user)
        assert answer.code == 0, answer.err
        return json.loads(answer.out)

    @precondition(lambda self: len(self.batches) < 3)
    @rule(repeats=st.integers(1, 3), faults=_FAULTS, is_native=st.sampled_from([True, True, False]))
    def submit(self, repeats, faults, is_native):
        number = len(self.batches)
        tasks = [{"overrides": {"env": {"VARIANT": variant}}} for variant in "ab"]
        # Without accounting, nothing records how an outside recipe's forgotten job ended.
        target = "probe_echo_1b" if is_native or not self.slurm.accounting else "pretrain_x_1b"
        jobs = {target: {"dtypes": "bf16", "scales": 1, "tasks": tasks}}
        file = self.root / f"jobs-{number}.yaml"
        file.write_text(json.dumps(jobs))
        self.batches.append((f"-f {file} -r {repeats} --env BATCH={number}", repeats))
        self.call(f"submit {self.batches[-1][0]}", faults)

    @precondition(lambda self: self.batches)
    @rule(flags=st.sampled_from(["", "--set time_limit=2h", "--env MORE=1"]), faults=_FAULTS)
    def resume_last_batch(self, flags, faults):
        self.call(f"submit --resume {flags}", faults)

    @precondition(lambda self: self.batches)
    @rule(pick=_PICK, flags=st.sampled_from(["", "--nice 5"]), faults=_FAULTS, user=_USERS)
    def resume_named_batch(self, pick, flags, faults, user):
        self.call(f"submit {_one(self.batches, pick)[0]} --resume {flags}", faults, user)

    @precondition(lambda self: self.slurm.jobs)
    @rule(pick=_PICK, faults=_FAULTS, user=_USERS)
    def resume_job(self, pick, faults, user):
        failed = [job for job in self.slurm.jobs if job.state not in (*_LIVE, "COMPLETED")]
        self.call(f"jobs resume {_one(failed or self.slurm.jobs, pick).id}", faults, user)

    @precondition(lambda self: self.slurm.live())
    @rule(pick=_PICK)
    def cancel(self, pick):
        self.call(f"jobs cancel {_one(self.slurm.live(), pick).id}")

    @precondition(lambda self: self.slurm.live())
    @rule(
        pick=_PICK,
        state=st.sampled_from(["RUNNING", "COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL"]),
    )
    def job_moves_on(self, pick, state):
        job = _one(self.slurm.live(), pick)
        if state == "RUNNING":
            self.slurm.start(job)
        else:
            self.slurm.end(job, state)

    @precondition(lambda self: self.slurm.live())
    @rule(pick=_PICK, name=st.sampled_from(["renamed", "a|b", "two\nlines"]))
    def rename(self, pick, name):
        job = _one(self.slurm.live(), pick)
        # Until its id is recorded, an outside recipe's job can only be found by its name.
        job.name = name if job.is_native else job.name + name

    @precondition(lambda self: self.slurm.jobs)
    @rule(pick=_PICK)
    def requeue_by_hand(self, pick):
        """Requeue only a job that has not been replaced. Otherwise the user would duplicate it."""
        job = _one(self.slurm.jobs, pick)
        same = [other for other in self.slurm.jobs if _label(other) == _label(job)]
        if job.state in ("FAILED", "NODE_FAIL") and not job.is_purged and job is same[-1]:
            job.state = "PENDING"

    @rule(seconds=st.sampled_from([1, 20, 400]))
    def time_passes(self, seconds):
        self.slurm.sleep(seconds)
        if seconds > 300:
            self.slurm.purge()

    @precondition(lambda self: self.slurm.jobs)
    @rule(pick=_PICK, everything=st.booleans())
    def delete_runs(self, pick, everything):
        victim = self.site.dir / "workloads" if everything else _one(self.slurm.jobs, pick).run_dir
        shutil.rmtree(victim, ignore_errors=True)
        self.deleted |= {job.id for job in self.slurm.jobs if not job.run_dir.exists()}

    @rule(
        user=_USERS, place=st.sampled_from(["here", "here", "another cluster", "controller down"])
    )
    def look(self, user, place):
        self.slurm.is_elsewhere = place == "another cluster"
        self.slurm.is_down = place == "controller down"
        listed = self.listed(user)
        self.slurm.is_elsewhere = False
        ended = {job["job_id"] for job in listed if job["ended"]}
        for job in self.slurm.live():
            # A user who cannot see a requeue still gets the state from before it.
            was_requeued = (job.run_dir / f"slurm-{job.id}.out").exists()
            can_see = place == "here" and (user == job.uid or not self.slurm.private)
            assert job.id not in ended or (was_requeued and not can_see), job.id

    @precondition(lambda self: self.slurm.jobs)
    @rule(pick=_PICK, verb=st.sampled_from(["resume", "cancel", "refresh"]))
    def work_in_a_copy(self, pick, verb):
        copy = Install(self.root / "copy")
        shutil.copytree(self.site.dir, copy.dir, symlinks=True, dirs_exist_ok=True)
        before = files_in(self.site.dir), [job.state for job in self.slurm.jobs]
        self.call(f"jobs {verb} {_one(self.slurm.jobs, pick).id}", site=copy)
        assert (files_in(self.site.dir), [job.state for job in self.slurm.jobs]) == before
        shutil.rmtree(copy.dir)

    @invariant()
    def no_job_is_doubled(self):
        live = self.slurm.live()
        assert len({job.run_dir for job in live}) == len(live)
        for (batch, variant), count in Counter(map(_label, [*live, *self.good_jobs()])).items():
            assert count <= self.batches[batch][1], (batch, variant)

    def good_jobs(self):
        completed = [job for job in self.slurm.jobs if job.state == "COMPLETED"]
        return [job for job in completed if job.id not in self.deleted]

    def check_that_nothing_is_hidden_or_missing(self):
        self.slurm.sleep(20)
        for user in (COLLEAGUE, OWNER):
            listed = {job["run_dir"]: job for job in self.listed(user)}
            latest = {
                str(job.run_dir): job for job in self.slurm.jobs if job.id not in self.deleted
            }
            for folder, job in latest.items():
                # Nothing is left of a job that was cancelled before its id was known, and purged.
                is_forgotten = job.is_purged and not self.slurm.accounting
                has_left_no_trace = (
                    is_forgotten and not (job.run_dir / f"slurm-{job.id}.out").exists()
                )
                if job.uid == user and not has_left_no_trace:
                    assert listed[folder]["job_id"] == job.id
                    assert listed[folder]["ended"] != job.is_live

        for job in self.slurm.live():
            if job.id in self.deleted:
                self.slurm.end(job, "CANCELLED")
        for job in self.slurm.live():
            self.slurm.end(job, "COMPLETED")
        self.slurm.private = False  # or each user would have to look at their jobs first
        for flags, repeats in self.batches:
            answer = self.call(f"submit {flags} --resume")
            assert answer.code == 0, answer.err
            again = self.call(f"submit {flags} --resume")
            assert f"{2 * repeats} of {2 * repeats} jobs are done" in again.out
        wanted = {
            (batch, variant): repeats
            for batch, (_, repeats) in enumerate(self.batches)
            for variant in "ab"
        }
        assert Counter(map(_label, [*self.slurm.live(), *self.good_jobs()])) == wanted

    def teardown(self):
        with self.scope:
            self.check_that_nothing_is_hidden_or_missing()
            self.totals["sequences"] += 1
            self.totals["jobs in Slurm"] += len(self.slurm.jobs)


class TrialsOnce(RuleBasedStateMachine):
    """Tunes and resumes, while trials fail, hang or lose their nodes, and launchers die."""

    BUDGET = 2.5

    def __init__(self, totals):
        super().__init__()
        self.totals = totals
        self.folder = tempfile.TemporaryDirectory()
        image = {"image": "example/torch:1", "runtime": "pyxis"}
        settings = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}, "container": image}
        self.site = Install(Path(self.folder.name), **settings)
        self.slurm = WorkingSlurm(self.outcome)
        self.fates, self.has_begun = [], False

    def outcome(self, record):
        self.no_candidate_runs_twice_at_once()
        fate = self.fates.pop(0) if self.fates else None
        if isinstance(fate, type):
            raise fate
        return fate or {"a": 800, "b": 1000}[record["env"]["MODE"]]

    def tune(self, flags=""):
        job = "-w pretrain_llama3.1_tiny -d bf16 --scale 8 --sweep-env MODE=a,b --trial-time 1m"
        line = "tune --resume" if self.has_begun else f"tune {job} --budget {self.BUDGET}"
        self.has_begun = True
        try:
            with self.slurm.installed(), contextlib.suppress(Killed):
                return self.site.call(f"{line} {flags}", code=None)
        finally:
            self.slurm.faults, self.slurm.is_down = [], False

    @rule(fates=_FATES, faults=_FAULTS, gives_nodes=st.booleans())
    def tune_or_resume(self, fates, faults, gives_nodes):
        self.fates, self.slurm.faults = fates, list(faults)
        self.slurm.place = lambda asked, _: ["n1"] if gives_nodes or not asked else None
        self.tune()

    @precondition(lambda self: self.slurm.live())
    @rule(pick=_PICK)
    def cancel(self, pick):
        self.slurm.end(_one(self.slurm.live(), pick), "CANCELLED")

    @invariant()
    def no_candidate_runs_twice_at_once(self):
        modes = [re.search(r"export MODE=(\w)", job.script)[1] for job in self.slurm.live()]
        assert len(set(modes)) == len(modes)

    @invariant()
    def the_budget_holds(self):
        assert 8 * self.slurm.node_seconds / 3600 <= self.BUDGET

    def teardown(self):
        with self.folder:
            self.fates = []
            tuning = json.loads(self.tune("--json" + " --budget 99" * self.has_begun).out)
            job_ids = [job_id for each in tuning["candidates"] for job_id in each["job_ids"]]
            # Nothing is left of a job that was cancelled in the queue before its id was known.
            started = {job.id for job in self.slurm.jobs if any(job.run_dir.glob("slurm-*.out"))}
            assert started <= set(job_ids) and len(set(job_ids)) == len(job_ids)
            best = next(each for each in tuning["candidates"] if each["settings"]["MODE"] == "b")
            assert not self.slurm.live() and best["place"] in ("winner", "failed")
            self.totals["trials"] += len(job_ids)


class StagesOnce(RuleBasedStateMachine):
    """Accepts and resumes, while sbatch fails, launchers die, and a second one resumes too."""

    def __init__(self, totals):
        super().__init__()
        self.totals = totals
        self.folder = tempfile.TemporaryDirectory()
        self.site = Install(Path(self.folder.name), **SETTINGS)
        self.slurm = AcceptingSlurm(Simulation(leaves=2, each=2, devices=1, spread=0))

    def accept(self, flags=""):
        has_begun = any(self.site.dir.glob("acceptance/accept-*"))
        return self.slurm.call(self.site, f"accept --level quick {'--resume' * has_begun} {flags}")

    @rule(
        faults=_FAULTS.map(lambda faults: [item for item in faults if item != "refusal"]),
        dies_after=st.integers(0, 12),
    )
    def accept_or_resume(self, faults, dies_after):
        jobs = itertools.count()

        def die():
            if next(jobs) == dies_after:
                raise Killed

        self.slurm.faults, self.slurm.before_job = faults, die
        self.accept()
        self.slurm.faults, self.slurm.before_job, self.slurm.is_down = [], lambda: None, False

    @rule(after=st.integers(0, 9), second_sends=st.integers(0, 9))
    def resume_beside_a_live_launcher(self, after, second_sends):
        """The second launcher sends some jobs between two of the first one's, and may die."""
        sends = itertools.count()

        def interleave():
            number = next(sends)
            if number == after:
                self.totals["second launchers"] += 1
                self.accept()
            elif number == after + 1 + second_sends:
                raise Killed

        self.slurm.before_sending = interleave
        self.accept()
        self.slurm.before_sending = lambda: None

    @precondition(lambda self: self.slurm.live())
    @rule(pick=_PICK)
    def cancel(self, pick):
        self.slurm.end(_one(self.slurm.live(), pick), "CANCELLED")

    @invariant()
    def no_job_is_doubled(self):
        kept = [job for job in self.slurm.jobs if job.state != "CANCELLED"]
        sent = Counter((job.name, *nodes_in(job.script, "nodelist")) for job in kept)
        assert set(sent.values()) <= {1}, sent

    def teardown(self):
        with self.folder:
            self.slurm.sleep(30)
            assert self.accept().code == 0
            self.no_job_is_doubled()
            # Each node's test and its probes, and then the fabric and the collectives.
            assert len(self.slurm.ran) == 4 + 4 + 2
            self.totals["acceptances"] += 1


def run_sequences(count, steps, random_seed, machine=ExactlyOnce):
    """Raises with the shortest failing sequence. Otherwise returns a count of each action."""
    totals = Counter()
    chosen = settings(
        max_examples=count,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )

    @seed(random_seed)
    def new_machine():
        return machine(totals)

    # On a disk, writing and deleting the installs' small files is much of the time.
    with mock.patch("tempfile.tempdir", folder_in_memory()):
        run_state_machine_as_test(new_machine, settings=chosen)
    return totals


def _one(items, pick):
    return items[pick % len(items)]


def _label(job):
    variables = job.env | dict(re.findall(r"^export (\w+)=(\w+)$", job.script, re.M))
    return int(variables["BATCH"]), variables["VARIANT"]
