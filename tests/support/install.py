"""An install directory, driven through the installed command."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import yaml

from llmb_run.cli.app import run_app
from llmb_run.cli.main import build_app
from llmb_run.cli.terminal import output
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.topology.criteria import CRITERIA
from support import eventually
from support.slowing import held
from support.warm import WARM_COMMAND

BIN = Path(sys.executable).parent
# Models are fetched once for all tests.
HF_HOME = str(Path.home() / ".cache/huggingface")


class Install:
    def __init__(self, folder, cluster=None, **settings):
        self.dir, self.program = folder, "llmb-run"
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        self.env = {**os.environ, "TMPDIR": str(folder / "tmp")}
        self.env.setdefault("HF_HOME", HF_HOME)
        config = {"schema_version": 2, "llmb_install": str(folder), "gpu_type": "cpu"}
        self._login = cluster.login if cluster else []
        if cluster:
            self.env |= cluster.variables
            config |= {
                "gpus_per_node": 1,
                "slurm": {"gpu_partition": "gpu", "cpu_partition": "cpu"},
            }
        elif "slurm" not in settings:
            config["scheduler"] = "local"
        self.config = folder / "cluster_config.yaml"
        self.config.write_text(yaml.safe_dump(config | settings))

    def start(self, line, *more, env=None, program=None):
        return subprocess.Popen(
            [*self._login, BIN / (program or self.program), *shlex.split(line), *map(str, more)],
            cwd=self.dir,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, line, *more, code=0, env=None, program=None):
        process = self.start(line, *more, env=WARM_COMMAND | (env or {}), program=program)
        return self.wait(process, code)

    def wait(self, process, code=0):
        out, err = process.communicate()
        return self._checked(process.returncode, out, err, code)

    def call(self, line, *more, code=0, env=None):
        """Like `run`, but in this process, which is ten times as quick."""
        words = [*shlex.split(line), *map(str, more)]
        out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in "12")
        output._warned.clear()
        before = Path.cwd()
        os.chdir(self.dir)
        try:
            with (
                mock.patch.dict(os.environ, self.env | (env or {})),
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
            ):
                run_app(build_app(words), "llmb-run", words)
        except SystemExit as ending:
            texts = (stream.buffer.getvalue().decode() for stream in (out, err))
            return self._checked(ending.code, *texts, code)
        finally:
            os.chdir(before)

    def json(self, line, *more, **options):
        return json.loads(self.run(line, *more, "--json", **options).out)

    def plan(self, line, *more, **options):
        return json.loads(self.call(f"submit --dry-run --json {line}", *more, **options).out)

    def submit(self, line, *more, **options):
        [job] = self.json(f"submit {line}", *more, **options)
        return job

    def job(self, job_id):
        return json.loads(self.call(f"jobs show {job_id} --json").out)

    def finished(self, job, code=0):
        return self.json(f"jobs wait {job['job_id']}", code=code)[0]

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def end_local_jobs(self):
        for said in self.dir.glob("workloads/*/experiments/*/*/local-*.json"):
            if json.loads(said.read_text())["ended_at"] is None:
                said.with_suffix(".cancel").touch()

    def _checked(self, status, out, err, code):
        logs = sorted(self.dir.glob("workloads/*/experiments/*/*/*.out"), key=os.path.getmtime)
        last_log = logs[-1].read_text(errors="replace")[-3000:] if logs else ""
        assert code is None or status == code, f"exit {status}\n{out}\n{err}\n{last_log}"
        assert "Traceback" not in err and "Unexpected" not in err, err
        return SimpleNamespace(code=status, out=out, err=err)


def program_of(checkout, folder):
    """Writes an `llmb-run` into the folder that runs this checkout's code, installed or not."""
    program = folder / "llmb-run"
    program.write_text(
        f"#!/bin/sh\nPYTHONPATH={shlex.quote(str(checkout / 'src'))}${{PYTHONPATH:+:$PYTHONPATH}} "
        f'exec {shlex.quote(sys.executable)} -m llmb_run "$@"\n'
    )
    program.chmod(0o755)
    return program


def events(job, kind):
    folder = Path(job["run_dir"]) if isinstance(job, dict) else job
    return [event for event in stream_events(folder) if event["event"] == kind]


def losses(job):
    """By step, a later attempt's in place of an earlier one's."""
    return list({event["step"]: event["loss"] for event in events(job, "step")}.values())


def reach_step(job, number, attempt=1):
    """Waits for it, and gives the ranks of that attempt."""

    def reached():
        starts, steps = events(job, "start"), events(job, "step")
        later = [s for s in steps if len(starts) >= attempt and s["time"] >= starts[-1]["time"]]
        return later and later[-1]["step"] >= number

    eventually(reached, 180, 0.02)
    return events(job, "start")[-1]["ranks"]


def pid_on(site, node, workload="accept_node", since=0):
    """Waits for the node's first process in a job of that workload, and gives its id."""

    def started():
        for folder in site.dir.glob(f"workloads/{workload}/experiments/*/*"):
            for start in events(folder, "start"):
                pids = [rank["pid"] for rank in start["ranks"] if rank["host"] == node]
                if pids and start["time"] > since:
                    return pids[0]
        return None

    return eventually(started, 240, 0.5)


@contextlib.contextmanager
def stopping_at(job, number, attempt=1):
    """Holds the job at that step until it is asked to stop, so that it cannot finish first."""
    with held(reach_step(job, number, attempt)[0]["pid"]):
        yield
        eventually(Path(job["run_dir"], STOP_FILE).exists)


def sets(**params):
    return " ".join(f"--set {shlex.quote(f'{name}={value}')}" for name, value in params.items())


# Beside other tests a rank often is slow, and confirming that takes up to 12 s.
ANY_RANK_SPEED = sets(slow_tolerance=0.99)
# For `accept` beside other tests, where it must be brief and no speed may count.
SHORT_NODES = sets(matmul_seconds=0.3, copy_seconds=0.1, iterations=2, all_reduce_mb=1)
SHORT_STAGES = f"{SHORT_NODES} {sets(pair_seconds=0.1, soak_seconds=0.2, collective_mb=1)}"
SHORT_STORAGE = sets(storage_seconds=0.1, storage_total_seconds=0.1, storage_block_mb=1)
ANY_SPEED = {"tolerance": dict.fromkeys(CRITERIA, "any")}


def any_speed_but(check):
    """Tolerances that judge only one check, since other tests slow the rest at random."""
    return {name: "any" for name in CRITERIA if name != check}
