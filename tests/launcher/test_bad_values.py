"""Values that cannot be stored, paths that cannot be used, and outputs that cannot be written."""

import inspect
import json
import subprocess
import typing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from llmb_run import api
from llmb_run.api.arguments import AcceptOptions, Filters
from support import ROOT
from support.recipes import recorded_run
from support.simulated_slurm import SimulatedSlurm

TINY = "-w pretrain_llama3.1 -s tiny -d fp32 --scale 1"
JOB = {"workload": "pretrain_llama3.1_tiny", "dtype": "fp32", "scale": 1}
LATIN = "caf\udce9"
# What execve(2) gives as MAX_ARG_STRLEN, less the name, the `=` and the NUL.
LONGEST = "x" * (32 * 4096 - 3)


@pytest.fixture
def slurm():
    slurm = SimulatedSlurm()
    with slurm.installed():
        yield slurm


@pytest.fixture
def site(install, slurm):
    return install(slurm={"gpu_partition": "gpu"})


@pytest.mark.train
@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["-r3", f"--env=NOTE={LATIN}"], {}, "'NOTE' is not valid UTF-8 at character 4"),
        ([f"--sweep-env=NOTE=a,{LATIN}"], {}, "'NOTE' is not valid UTF-8"),
        ([f"--set=dataset=[synthetic,{LATIN}]"], {}, "'dataset' is not valid UTF-8"),
        ([f"--slurm-arg=comment={LATIN}"], {}, "'comment' is not valid UTF-8"),
        (["--slurm-arg=export=NOTE"], {"NOTE": LATIN}, "'NOTE' is not valid UTF-8"),
        ([], {"GITLAB_USER_LOGIN": LATIN}, "its user is not valid UTF-8"),
        ([f"--env=A={LONGEST}x"], {}, "Linux allows 131,071"),
        ([f"--env=A{n}={'é' * 60_000}" for n in range(3)], {}, "the limit is 1,048,576"),
        ([f"--env=A={LONGEST}", f"--set=seed={list(range(130))}"], {}, "one batch's record"),
        (["--set=dataset=~nosuchuser/x.jsonl"], {}, "starts with ~nosuchuser"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_in_any_job_sends_none(site, slurm, words, env, message):
    assert message in site.call(f"submit {TINY}", *words, env=env, code=1).err
    assert not slurm.live() and not list(site.dir.glob(".llmb/batches/*"))


@pytest.mark.parametrize("section", ["env: {NOTE: %s}", "params: {dataset: %s}"])
@pytest.mark.parametrize("value", [r'"\ud800"', r'"a\0"', LONGEST], ids=["lone", "NUL", "long"])
def test_a_bad_value_in_a_job_file_is_named_with_its_line(site, slurm, section, value):
    tasks = "  - {dtypes: fp32, scales: [1]}\n  - {dtypes: fp32, scales: [1], overrides: {%s}}\n"
    site.write("jobs.yaml", "pretrain_llama3.1_tiny:\n  tasks:\n" + tasks % (section % value))
    assert "jobs.yaml:4: " in site.call("submit -f jobs.yaml", code=1).err and not slurm.live()


@pytest.mark.train
def test_the_longest_variable_that_linux_takes_is_sent_and_read_back(site):
    subprocess.run(["/bin/true"], env={"A": LONGEST}, check=True)
    with pytest.raises(OSError, match="too long"):
        subprocess.run(["/bin/true"], env={"A": LONGEST + "x"}, check=True)
    install = api.open_install(site.dir)
    [job] = install.submit(install.plan(**JOB, env={"A": LONGEST, "B": "é😀"}))
    assert [listed.job_id for listed in install.jobs()] == [job.job_id]
    assert json.loads(Path(job.run_dir, "run.json").read_text())["env"]["B"] == "é😀"


def test_every_argument_of_the_api_answers_a_bad_value_with_our_own_error(site, monkeypatch):
    monkeypatch.chdir(site.dir)
    Path("loop.json").symlink_to("loop.json")
    install = api.open_install(site.dir)
    recorded_run(site, 1000)
    texts = ["a\0.json", "\ud800.json", "~nosuchuser/a.json", "loop.json", "x" * 300 + ".json"]
    values = [*texts, object(), float("nan"), ["a\0"], {"A": "\ud800"}, {"a\0": 1}]
    usual = {
        api.open_install: {},
        install.workload: {},
        install.plan: JOB,
        install.submit: {"plan": install.plan(**JOB)},
        install.wait: {"jobs": []},
        install.cancel: {},
        install.jobs: {},
        install.report: {},
        install.compare: {"baseline": install.report()},
        install.history: {},
        install.prune: {},
        install.accept: {"resume": True},
        install.tune: JOB | {"dry_run": True},
    }
    refused = 0
    for function, arguments in usual.items():
        names = list(inspect.signature(function).parameters)
        more = {"filters": Filters, "options": AcceptOptions}.get(names[-1])
        for name in [*names[:-1], *typing.get_type_hints(more)] if more else names:
            for value in values:
                try:
                    function(**arguments | {name: value})
                except api.LlmbError as error:
                    refused += 1
                    assert "Unexpected" not in str(error), (function, name, value)
    assert refused > 800


def test_a_fault_of_ours_reaches_the_caller_as_a_system_failure(site):
    install = api.open_install(site.dir)
    with (
        mock.patch("llmb_run.api.install.history_of", side_effect=KeyError("x")),
        pytest.raises(api.SystemFailure, match="KeyError") as caught,
    ):
        install.history()
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_tuning_that_failed_or_is_incomplete_is_false(site):
    tuning = api.open_install(site.dir).tune(**JOB, sweep_env={"A": [1, 2]}, dry_run=True)
    verdicts = ("winner", "tie", "incomplete", "failed")
    assert [bool(replace(tuning, verdict=name)) for name in verdicts] == [True, True, False, False]


@pytest.mark.parametrize("command", ["report", "history", "accept", "archive"])
def test_an_output_that_cannot_be_written_as_named_is_refused(site, slurm, command):
    recorded_run(site, 1000)
    assert "End " in site.call(f"{command} -o r.xlsx", code=1).err
    assert "~nosuchuser" in site.call(f"{command} -o ~nosuchuser/r.json", code=1).err
    ending = "zst" if command == "archive" else "json"
    site.call(f"{command} -o {site.config}/r.{ending}", code=2)
    assert not list(site.dir.glob("r.*")) and not slurm.live()


@pytest.mark.parametrize("line", ["-o r.txt", "-o r", "-o r.xlsx --format table"])
def test_a_table_can_still_be_written_to_a_file(site, line):
    recorded_run(site, 1000)
    site.call(f"report {line}")
    assert (site.dir / line.split()[1]).read_text() == site.call("report").out


def test_a_path_in_the_config_that_cannot_be_expanded_is_named_with_its_line(install):
    site = install(llmb_repo="~nosuchuser/recipes")
    assert "cluster_config.yaml:3: llmb_repo " in site.call("list", code=1).err


def test_only_one_function_expands_a_users_path():
    sources = (ROOT / "src/llmb_run").rglob("*.py")
    assert [path.name for path in sources if ".expanduser()" in path.read_text()] == ["paths.py"]
