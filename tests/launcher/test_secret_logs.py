"""No log holds a secret, whoever printed it, and masking loses nothing else."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.summary import write_result
from llmb_run.contract.secrets.log_filter import LogFilter
from llmb_run.recipes.setup.runner import masking
from llmb_run.runs.secrets.fingerprints import FINGERPRINTS_FILE
from support.outside_output import megatron_log
from support.recipes import own_workload, recipe, recorded_run
from support.secrets import AWKWARD, SLURM, archived, leaks, stand_in_slurm

KEY = "MadeUpKey0123456789"
PEM = "-----BEGIN PRIVATE KEY-----\n" + "MadeUpBase64Line\n" * 2 + "-----END PRIVATE KEY-----\n"

TRACER = """
import os
from llmb_run.checks import Check, main

class Tracer(Check):
    def run(self):
        os.system('''
            set -x; true login "$WANDB_API_KEY" "$MINE" "$SHELL_TOKEN" "${HEADER##* }"; set +x
            echo "$WANDB_API_KEY" | tee side.log >"$SEEN"
            printf 'last words'
        ''')
        self.session.measure("fetch", 1, "s", better="lower", key=os.environ["WANDB_API_KEY"])

main(Tracer)
"""
# Runs the job at once, with its output where Slurm would put it.
RUNS_THE_JOB = """
for word; do case $word in --output=*) log=${word#*=};; esac; done
bash "$word" >"${log%/*}/slurm-7.out" 2>&1
echo 7
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"é {KEY}\rnext {KEY}", "é ***\rnext ***"),
        ("> Authorization: Bearer Unknown123\nok\n", "> Authorization: ***\nok\n"),
        (f"got hf_{'Ab1' * 11} here\n", "got *** here\n"),
        ("from https://bob:Unknown1@a.invalid/b\n", "from https://bob:***@a.invalid/b\n"),
        (f"killed at {KEY[:12]}", "killed at ***"),
        ("Made it: 1 of 1, max_tokens=1\nMade", "Made it: 1 of 1, max_tokens=1\nMade"),
    ],
)
def test_a_pause_anywhere_in_the_output_lets_no_secret_through(text, expected):
    # What comes before a secret and shows what it is may be out before that is clear.
    pattern = re.escape(expected).replace(r"\*\*\*", r"(h|hf|[Bear ]*)\*+")
    for cut in range(len(text)):
        log_filter = LogFilter({"MINE": KEY, "SHORT": "1"}, ["MINE", "SHORT"])
        pieces = [log_filter.feed(text[:cut]), log_filter.pause(), log_filter.feed(text[cut:])]
        assert re.fullmatch(pattern, "".join(pieces) + log_filter.finish()), cut


def test_a_private_key_is_masked_line_by_line():
    log_filter = LogFilter({}, [])
    shown = "".join(log_filter.feed(line) for line in f"{PEM}after\n".splitlines(keepends=True))
    assert "MadeUp" not in shown and shown.endswith("-----END PRIVATE KEY-----\nafter\n")


def test_the_filter_writes_an_unfinished_line_and_keeps_every_byte():
    command = [sys.executable, "-m", "llmb_run.contract.secrets.log_filter"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        job.stdin.write(b"50% \xff\0\xc3")
        assert select.select([job.stdout], [], [], 60)[0]
        assert job.stdout.read(6) == b"50% \xff\0"
        long_line = b"\xa9" + b"x" * 200_000
        assert job.communicate(long_line)[0] == b"\xc3" + long_line


@pytest.mark.slow
def test_what_a_job_s_programs_print_is_masked_before_it_is_stored(install, tmp_path):
    settings = own_workload(tmp_path / "repo", "check_tracer", TRACER, process_group=False)
    metadata = tmp_path / "repo/check_tracer/metadata.yaml"
    metadata.write_text(metadata.read_text().replace("run:\n", "run:\n  node_logs: true\n"))
    site = install(**settings, secrets=["MINE"])
    site.env |= {"MINE": AWKWARD, "SHELL_TOKEN": "MadeUp-shell", "SEEN": str(tmp_path / "seen")}
    line = "-w check_tracer_1b --scale 1 --env 'HEADER=Authorization: Bearer MadeUpBearer1'"
    job = site.submit(f"{line} --env WANDB_API_KEY={KEY} --wait")
    assert (tmp_path / "seen").read_text() == f"{KEY}\n"
    log = Path(job["run_dir"], "local-1.out").read_text()
    # Masking it afterwards would have left a star for each character.
    assert "+ true login *** " in log and "****" not in log
    assert log.endswith("last wordsSUCCESS\n")
    assert Path(job["run_dir"], "node-0.log").read_text() == log.removesuffix("SUCCESS\n")
    assert not leaks(site) and "MadeUp" not in str(archived(site))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_script_keeps_its_last_lines_and_its_status(install, tmp_path, stop):
    site = install(**SLURM, **own_workload(tmp_path / "repo", "check_x", "", process_group=False))
    site.env |= stand_in_slurm(tmp_path / "bin", sbatch="echo 7")
    srun = tmp_path / "bin/srun"
    srun.write_text(
        "#!/bin/bash\ntrap 'echo saved $A_KEY; exit 3' TERM\n"
        "env printf 'up %s\\nhalf of %.12s' $A_KEY $A_KEY\nwhile :; do sleep 0.1; done\n"
    )
    srun.chmod(0o755)
    [job] = json.loads(site.call(f"submit -w check_x_1b --scale 1 --env A_KEY={KEY} --json").out)
    with subprocess.Popen(
        ["bash", Path(job["run_dir"], "job.sbatch")],
        env=site.env | {"A_KEY": KEY, "SLURM_JOB_ID": "7"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        first_line = script.stdout.readline()
        os.killpg(script.pid, stop)
        rest = script.stdout.read()
    assert first_line == "up ***\n" and rest.startswith("half of ***") and "MadeUp" not in rest
    if stop == signal.SIGTERM:
        # bash loses the status of a child that ends just as a trapped signal arrives.
        assert script.returncode in (3, 128 + stop)
        assert rest.endswith("saved ***\nINTERRUPT: terminated\n")


@pytest.mark.slow
def test_a_node_with_no_python_runs_the_job_and_has_its_log_masked_later(install, tmp_path):
    site = install(**SLURM, **own_workload(tmp_path / "repo", "check_x", "", process_group=False))
    runs_it = f'for job; do :; done; sed "s|{sys.executable}|absent|" "$job" >../copy\n'
    runs_it += "SLURM_JOB_ID=7 bash ../copy >slurm-7.out 2>&1; rm ../copy; echo 7"
    site.env |= stand_in_slurm(tmp_path / "bin", sbatch=runs_it) | {"LLMB_SKIP_PP": "1"}
    for name, script in (("python3", "exit 1"), ("srun", "echo $A_KEY")):
        site.write(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    site.call(f"submit -w check_x_1b --scale 1 --env A_KEY={KEY}")
    [log] = leaks(site)
    site.call("jobs")
    assert log.read_text().endswith(f"masked when the job ends.\n{'*' * len(KEY)}\nSUCCESS\n")


@pytest.mark.slow
def test_a_pod_masks_its_output_and_leaves_its_events_alone(tmp_path):
    event = 'LLMB_EVENT {"tokens": 131072}'
    command = [sys.executable, "-m", "llmb_run.schedulers.kubeflow.pod.supervisor", "--role=check"]
    command += [f"--run-dir={tmp_path}", "--time-limit=60", "--stop-grace=1", "--start-timeout=60"]
    command += ["--secrets=MINE,PIN", "--", "sh", "-c", f"echo $MINE $PIN '{event}' $MINE >&2"]
    env = {**os.environ, "MINE": KEY, "PIN": "131072"}
    assert subprocess.check_output(command, env=env, text=True).endswith(f"*** *** {event} ***\n")


@pytest.mark.parametrize("launcher", ["sbatch", "configured_sbatch"])
def test_an_outside_recipe_s_logs_are_masked_with_no_stored_secret(install, tmp_path, launcher):
    (tmp_path / "played").write_text(megatron_log())
    script = f'set -x; true "$WANDB_API_KEY" "$MINE" $DB_PASSWORD; set +x; cat {tmp_path}/played'
    site = install(
        **SLURM,
        **recipe(tmp_path / "repo", "pretrain_x", script, launcher, framework="megatron_lm"),
        secrets=["MINE"],
    )
    site.env |= stand_in_slurm(tmp_path / "bin", sbatch=RUNS_THE_JOB) | {"LLMB_SKIP_PP": "1"}
    secrets = (f"WANDB_API_KEY={KEY}", f"MINE={AWKWARD}", "DB_PASSWORD=iteration")
    site.call("submit -w pretrain_x_1b --scale 1", *(f"--env={item}" for item in secrets))
    [log] = leaks(site)
    [fingerprints] = site.dir.rglob(FINGERPRINTS_FILE)
    assert fingerprints.stat().st_mode & 0o777 == 0o600

    queue = tmp_path / "bin/squeue"
    row = f"|0:10|$(date +%s)|pretrain_x_1b_bf16|{tmp_path}/repo/pretrain_x"
    queue.write_text(f'#!/bin/sh\necho "7|RUNNING None{row}"\n')
    files = archived(site)
    assert "+ true *** " in files["slurm-7.out"] and FINGERPRINTS_FILE not in files
    assert "MadeUp" not in str(files) + site.call("jobs log 7 --tail 9999").out
    intact = fingerprints.read_text()
    fingerprints.write_text(intact[:-9])
    assert "cannot be masked in its logs" in site.call("archive", code=1).err
    fingerprints.write_text(intact)

    before = log.stat()
    queue.write_text(f'#!/bin/sh\necho "7|COMPLETED None{row}"\n')
    assert round(site.job(7)["result"]["step_time_s"]["mean"], 3) == 2.395
    assert not leaks(site) and "iteration" not in log.read_text().partition("\n")[0]
    assert (log.stat().st_size, log.stat().st_mtime) == (before.st_size, before.st_mtime)


@pytest.mark.train
def test_a_refusal_by_sbatch_repeats_no_secret(install, tmp_path):
    site = install(**SLURM, secrets=["MINE"])
    site.env |= stand_in_slurm(tmp_path / "bin", sbatch='echo "denied $MINE" >&2; exit 1')
    line = f"submit -w pretrain_llama3.1_tiny -d fp32 --scale 1 --env MINE={KEY}"
    assert "denied ***" in site.call(line, code=2).err


@pytest.mark.train  # for matplotlib
def test_an_earlier_release_s_half_masked_header_is_shown_nowhere(install):
    site = install()
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=*** MadeUpTokenA123"}
    stored = {"env": env, "resources": {}, "settings": {"job_config": {"env_overrides": env}}}
    recorded_run(site, 1000, **stored, tag="hf_MadeUpTokenB123")
    run = recorded_run(site, 1000, state="FAILED", **stored)
    EventWriter(run.dir).append("end", status="failed", reason="401 for MadeUpTokenA123")
    write_result(run.dir)
    run.log.write_text("OSError: 401 for MadeUpTokenA123 and MadeUpTokenC123\n")
    site.write(run.dir / "job.sbatch", "export OF_CONFIG='Authorization: Bearer MadeUpTokenC123'\n")
    for name in ("m.prom", "r.md", "r.json", "r.html"):
        site.call(f"report -o {name}", code=None)
    shown = [(site.dir / name).read_text() for name in ("m.prom", "r.md", "r.json", "r.html")]
    shown += [site.call(line) for line in ("jobs --json", "jobs show 2", "jobs log 2", "history")]
    assert "401 for ***" in str(shown) and "MadeUp" not in str([shown, archived(site)])
    assert "Authorization=***" in shown[0]


@pytest.mark.slow
def test_a_set_up_prints_no_secret_and_leaves_none_in_its_job_s_log(tmp_path, capfd):
    env = {**os.environ, "MINE": KEY}
    context = Mock(env=env, workload_dir=tmp_path, **{"cluster.config.secrets": ["MINE"]})
    with masking(context):
        script = 'set -x; echo "key $MINE" >slurm-1.out'
        subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path, check=True)
    assert capfd.readouterr().err == "+ echo 'key ***'\n"
    assert (tmp_path / "slurm-1.out").read_text() == f"key {'*' * len(KEY)}\n"
