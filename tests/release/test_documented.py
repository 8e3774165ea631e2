"""What the manual shows works: today's, and the release's where that differs."""

import inspect
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer.main

from llmb_run import api
from llmb_run.cli import install as installer
from llmb_run.cli.main import build_app
from support import ROOT
from support.docs import blocks, code_of, every_page, versions_of, write_released_examples
from support.recipes import recorded_run

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def examples_on(name):
    return pytest.mark.parametrize("page", versions_of(name, code_of))


def commands_where(is_wanted):
    """Each page's `llmb-run` lines. tests/jobs/test_guides.py runs those of the guides."""

    def commands_of(text):
        lines = re.findall(r"^llmb-run (.*)", "".join(blocks(text, "sh")), re.M)
        return [shlex.split(line, comments=True) for line in lines]

    def wanted(text):
        return is_wanted(commands_of(text))

    pages = [name for name in every_page() if "/guides/" not in name]
    return pytest.mark.parametrize("commands", [v for p in pages for v in versions_of(p, wanted)])


def without(*unwanted):
    return lambda commands: [
        words for words in commands if not any(text in " ".join(words) for text in unwanted)
    ]


def up_to_the_last_page(commands):
    """Those before a command that draws a page may make its inputs."""
    drawing = [place for place, words in enumerate(commands) if ".html" in " ".join(words)]
    return without("doctor")(commands[: max(drawing, default=-1) + 1])


def follow(site, commands, request):
    if request.node.callspec.id.endswith("released"):
        write_released_examples(site.dir)
    else:
        shutil.copytree(ROOT / "examples", site.dir / "examples")
    [job] = site.plan("-w pretrain_llama3.1_8b -d bf16 --scale 8")
    work = {"workload": job["workload"], "params": job["params"]}
    recorded_run(site, 60_000, **work)
    for words in commands:
        if words[0] == "submit":
            words = [*words, "--dry-run"]
        # The gate passes only on runs that are newer than the baseline.
        if words[0] in ("submit", "compare"):
            for _ in range(3):
                recorded_run(site, 60_000, **work)
        site.call("", *words, env={"PATH": ""})


@pytest.mark.slow
@commands_where(without("doctor", ".html"))
def test_commands_work(install, commands, request):
    follow(install(**H100), commands, request)


@pytest.mark.slow
@pytest.mark.train  # for matplotlib
@commands_where(up_to_the_last_page)
def test_commands_that_draw_a_page(install, commands, request):
    site = install(**H100)
    follow(site, commands, request)
    [name] = [word for word in commands[-1] if word.endswith(".html")]
    assert "pretrain_llama3.1" in (site.dir / name).read_text()


@pytest.mark.slurm
@pytest.mark.train
@commands_where(lambda commands: [words for words in commands if words[0] == "doctor"])
def test_doctors_commands(install, cluster, commands):
    site = install(cluster=cluster, workloads={"installed": ["pretrain_llama3.1"]})
    for words in commands:
        out = site.call("", *words).out
        assert "sees the install" in out and "0 failure(s)" in out


@pytest.mark.parametrize("page", versions_of("docs/commands.md"))
def test_every_flag_exists(page):
    def flags(command):
        yield from (flag for param in command.params for flag in param.opts)
        for child in getattr(command, "commands", {}).values():
            yield from flags(child)

    known = {
        flag for app in (build_app(), installer.app) for flag in flags(typer.main.get_command(app))
    }
    assert set(re.findall(r"--\w[\w-]*", page)) - known == set()


@pytest.mark.slow
@examples_on("docs/job-files.md")
def test_the_job_files(install, page):
    site = install(**H100)
    for language, name, count in (("text", "a.txt", 8), ("yaml", "a.yaml", 36)):
        site.write(name, blocks(page, language)[0])
        assert len(site.plan(f"-f {name}")) == count


@examples_on("docs/verdicts.md")
def test_the_hand_written_baseline(install, page):
    site = install(**H100)
    site.write("hand.json", blocks(page, "json")[0])
    assert "missing" in site.call("compare --baseline hand.json", code=3).out


@examples_on("docs/configuration.md")
def test_the_config(install, page):
    site = install(**H100)
    head = "schema_version: 2\nllmb_install: .\ngpu_type: h100\n"
    samples = "".join(blocks(page, "yaml"))
    site.config.write_text(samples if "schema_version" in samples else head + samples)
    assert site.call("list").err == ""


@pytest.mark.slow
@pytest.mark.train
@examples_on("docs/adding-a-workload.md")
def test_adding_a_workload(install, tmp_path, page):
    repo = tmp_path / "repo"
    site = install(llmb_repo=str(repo), workloads={"installed": ["finetune_headlines"]})
    site.write(repo / "headlines/metadata.yaml", blocks(page, "yaml")[0])
    site.write(repo / "headlines/train.py", blocks(page, "python")[0])
    site.write("news.jsonl", '{"article": "It rained all day.", "headline": "Rain"}\n')
    line = blocks(page, "console")[0].removeprefix("llmb-run")
    assert "tokens/s" in site.run(f"{line} --set max_steps=3").out


@pytest.mark.slow
@examples_on("docs/adding-a-check.md")
def test_adding_a_check(install, tmp_path, page):
    site = install(llmb_repo=str(tmp_path / "repo"), workloads={"installed": ["check_fsync"]})
    site.write(tmp_path / "repo/fsync/metadata.yaml", blocks(page, "yaml")[0])
    site.write(tmp_path / "repo/fsync/check.py", blocks(page, "python")[0])
    line = blocks(page, "console")[0].removeprefix("llmb-run")
    assert site.run(line).out.count("fsync_latency:") == 3
    assert "FAIL: Writes are slow" in site.run(f"{line} --set limit_ms=0").out


@pytest.mark.slow
@pytest.mark.train
@examples_on("docs/python.md")
def test_the_python_example(install, page):
    site = install()
    command = [sys.executable, "-c", blocks(page, "python")[0]]
    done = subprocess.run(command, cwd=site.dir, env=site.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert lines[0] == "2 jobs, each on 1 node(s)" and len(lines) == 5
    assert lines[2].startswith("job 3 is COMPLETED") and lines[3].startswith("job 4 is COMPLETED")
    [verdict] = site.json("compare --baseline base.json --threshold 0.9", code=None)
    assert lines[4] == f"{verdict['verdict']} at {verdict['ratio']:.2f} of the baseline"


def rows_under(heading, page):
    """The first two cells of each row of a section's table."""
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.M)


@pytest.mark.parametrize("page", versions_of("docs/python.md"))
def test_the_apis_methods_take_the_documented_arguments(page):
    rows = rows_under("Functions", page)
    calls = [call for first, _ in rows for call in re.findall(r"`(\w+)\((.*?)\)`", first)]
    assert len(calls) >= 13
    for name, arguments in calls:
        parameters = inspect.signature(getattr(api.Install, name)).parameters
        named = re.findall(r"(?:^|, )(\w+)", arguments)
        assert set(named) <= parameters.keys(), name


@pytest.mark.parametrize("page", versions_of("docs/python.md"))
def test_the_apis_values_and_errors_exist(page):
    described = page.partition("\n## Functions\n")[2].partition("\n## What is public\n")[0]
    names = set(re.findall(r"`((?:[A-Z][a-z]+)+)`", described)) - {"True", "KeyboardInterrupt"}
    assert len(names) >= 23 and names | {"open_install"} <= set(api.__all__)
    assert all(hasattr(api, name) for name in api.__all__)


# The changelog says what to write instead.
REMOVED_NAMES = (
    "llmb_run.train.probe.SLOW_BELOW",
    "llmb_run.train.finetune.encoding.chat_messages",
)


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.parametrize("page", versions_of("docs/python.md"))
def test_every_public_name_imports(page):
    names = [
        f"{module}.{name}"
        for modules, listed in rows_under("What is public", page)
        for module in re.findall(r"`([\w.]+)`", modules)
        # What follows "with its" are an instance's attributes, which test_checks.py uses.
        for name in re.findall(r"`(\w+)`", listed.partition("with its")[0])
    ]
    assert len(names) >= 36
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for name in names:
        if name in REMOVED_NAMES:
            assert f"`{name.rpartition('.')[2]}`" in changelog
        else:
            assert pkgutil.resolve_name(name) is not None
