"""A simulated Slurm whose nodes are a simulated cluster, so that the real `accept` runs on it."""

import contextlib
import json
from unittest import mock

from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.measurement import Measurement
from llmb_run.contract.records.summary import write_result
from llmb_run.jobs.submission import Submitter
from llmb_run.schedulers.commands import CommandResult
from llmb_run.topology.hostlist import expand
from support.recipes import record_exit
from support.simulated_slurm import Killed, SimulatedSlurm
from support.tuning import nodes_in

SETTINGS = {
    "gpu_type": "h100",
    "slurm": {"gpu_partition": "gpu"},
    "container": {"image": "example/torch:1", "runtime": "pyxis"},
}
_SUBMIT = Submitter.submit
_SINFO_STATES = {"busy": "allocated", "drained": "drained", "down": "down"}


class AcceptingSlurm(SimulatedSlurm):
    """Whenever the launcher sleeps, the jobs in the queue run on the cluster and end.

    `before_job` is called as each starts, and `before_sending` before a launcher claims one.
    Either may raise, as a signal would in the launcher.
    """

    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster
        self.gpus = {}
        self.before_job = self.before_sending = lambda: None
        # Each job that has run: its stage, its parameters, and what it reported.
        self.ran = []
        self._met = {}

    @contextlib.contextmanager
    def installed(self):
        def after_the_hook(*arguments):
            self.before_sending()
            return _SUBMIT(*arguments)

        with super().installed(), mock.patch.object(Submitter, "submit", after_the_hook):
            yield self

    def call(self, site, line, **options):
        """Run a command. Return None if its launcher is killed."""
        with self.installed(), contextlib.suppress(Killed):
            return site.call(line, **{"code": None, **options})
        return None

    def accept(self, site, flags="--level quick"):
        answer = self.call(site, f"accept --json {flags}")
        assert answer.code in (0, 3), answer.err
        verdict = json.loads(answer.out)
        assert (answer.code == 0) == (verdict["verdict"] == "pass")
        return verdict

    def sleep(self, seconds):
        super().sleep(seconds)
        self.is_down = False
        self.work()

    def work(self):
        for job in self.live():
            self.before_job()
            self._work(job)

    def run(self, command, *more, **options):
        cluster = self.cluster
        if command[0] == "sinfo":
            rows = []
            for node in cluster.nodes:
                why = cluster.unavailable.get(node)
                state = f"{_SINFO_STATES[why.kind]}|{why.detail or 'none'}" if why else "idle|none"
                gres = f"{node}|gpu:h100:{self.gpus.get(node, cluster.devices)}(S:0-1)"
                rows.append(gres if "%G" in command[-1] else f"gpu*|{node}|{state}")
            return CommandResult(0, "\n".join(rows) + "\n", "")
        if "topology" in command:
            return CommandResult(0, cluster.text if cluster.has_topology else "", "")
        return super().run(command, *more, **options)

    def nodes_of(self, job):
        """Return the nodes that a job names, or else all that it does not exclude."""
        excluded = nodes_in(job.script, "exclude")
        others = [node for node in self.cluster.nodes if node not in excluded]
        return nodes_in(job.script, "nodelist") or others

    def _meeting(self, params, nodes):
        """Return the nodes that a storage job leads: those of its batch that have not met yet."""
        met = self._met.setdefault(params["meeting_dir"], set())
        if met.issuperset(nodes):
            return []
        jobs = (
            job
            for job in self.live()
            if _spec(job)["params"].get("meeting_dir") == params["meeting_dir"]
        )
        others = [node for job in jobs for node in self.nodes_of(job) if node not in met]
        met.update(others)
        return list(dict.fromkeys([*nodes, *others]))

    def _work(self, job):
        self.start(job)
        if job.state != "RUNNING":
            return
        self._slept_s += 1
        spec = _spec(job)
        params = spec["params"]
        nodes = self.nodes_of(job)
        stage = stage_of(spec, nodes)
        together = (
            self._meeting(params, nodes) if stage == "storage" else expand(params.get("nodes", ""))
        )
        reported = self.cluster.job(stage, nodes, params, together)
        self.ran.append((stage, params, reported))
        if reported.lost:
            job.state = "NODE_FAIL"
            return
        if stage in ("nodes", "reach", "burn-in", "storage"):
            for number, node in enumerate(nodes):
                _write_check(job.run_dir, reported, number, node)
        else:
            _write_ranks(job.run_dir, reported, spec["scale"])
        write_result(job.run_dir)
        job.state = "COMPLETED" if reported.finished else "FAILED"
        record_exit(job.run_dir, job.id, int(not reported.finished), elapsed_s=1)


def _spec(job):
    return json.loads((job.run_dir / "spec.json").read_text())


def stage_of(spec, nodes):
    if spec["workload"] == "microbenchmark_storage":
        return "storage"
    if spec["workload"] == "accept_node":
        return "burn-in" if spec["params"]["burn_in_s"] else "nodes"
    if spec["workload"].startswith("accept_"):
        return spec["workload"].removeprefix("accept_")
    return "scaling" if len(nodes) > 1 else "training"


def _write_check(folder, job, number, node):
    log = EventWriter(folder, node_rank=number)
    ranks = [{"rank": number, "host": node, "device": "host"}]
    log.append("start", ranks=ranks, first_step=1, max_steps=0, planned_world_size=len(job.nodes))
    # The first node also reports for those of other jobs.
    others = {None, *(item.node for item in job.notes)} if number == 0 else set()
    others |= {item.labels.get("node") for item in job.measurements if number == 0}
    speaks_for = {node} | others.difference(job.nodes)
    own = [item for item in job.measurements if item.labels.get("node") in speaks_for]
    own += [item for item in (*job.notes, *job.probes) if item.node in speaks_for]
    own += [item for item in job.findings if speaks_for.intersection(item.nodes)]
    for item in (*own, Measurement("done", 1, "", "higher", {"node": node}, judged=False)):
        log.report(item)
    if job.finished:
        log.append("end", status="completed")


def _write_ranks(folder, job, scale):
    log = EventWriter(folder)
    hosts = [node for node in job.nodes for _ in range(scale // len(job.nodes))]
    ranks = [{"rank": rank, "host": host, "device": "cuda"} for rank, host in enumerate(hosts)]
    rates = [item.value for item in job.measurements if item.name == "training"]
    log.append(
        "start", ranks=ranks, first_step=1, max_steps=3 * len(rates), planned_world_size=scale
    )
    for rate in rates:
        for step in (1, 2, 3):
            log.append(
                "step",
                step=step,
                loss=1,
                step_time_s=16384 / rate,
                tokens=16384 * scale,
                timed=True,
            )
    for item in (*(() if rates else job.measurements), *job.notes, *job.transfers, *job.findings):
        log.report(item)
    if job.finished:
        log.append("end", status="completed")
    else:
        log.append("end", status="failed", reason=job.problem or "it was cut off")
