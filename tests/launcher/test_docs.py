"""The links, commands, keys and samples in the docs agree with the code."""

import re
import shlex

import pytest
import typer.main

from llmb_run.cli import install as installer
from llmb_run.cli.main import build_app
from llmb_run.config.acceptance import AcceptanceSettings
from llmb_run.config.cluster import (
    ClusterConfig,
    Container,
    Install,
    Workloads,
    WorkloadSettings,
)
from llmb_run.config.kubeflow import Kubeflow
from llmb_run.config.resources import Resources
from support import ROOT, WORKLOADS
from support.recipes import recorded_run

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *WORKLOADS.glob("*/README.md")])
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands_of(page):
    return re.findall(r"^llmb-run (.*)", "".join(blocks(page, "sh")), re.M)


def text_of(*names):
    return "".join((ROOT / "docs" / name).read_text() for name in names)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *GUIDES], ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|<img src=")([^)":]+)[)"]', prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == sorted(map(name_of, (ROOT / "docs").rglob("*.md")))


# tests/jobs/test_guides.py runs the commands of the guides.
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=name_of)
def test_commands_work(install, page):
    site = install(**H100)
    (site.dir / "examples").symlink_to(ROOT / "examples")
    [job] = site.plan("-w pretrain_llama3.1_8b -d bf16 --scale 8")
    work = {"workload": job["workload"], "params": job["params"]}
    recorded_run(site, 60_000, **work)
    for line in commands_of(page):
        words = shlex.split(line, comments=True)
        if words[0] == "doctor" or ".html" in line:  # these need Slurm and matplotlib
            words = [*words, "--help"]
        if words[0] == "submit":
            words = [*words, "--dry-run"]
            for _ in range(3):
                recorded_run(site, 60_000, **work)
        site.call("", *words, env={"PATH": ""})


def test_every_command_and_flag_is_described():
    def names(command):
        yield from (
            flag for param in command.params for flag in param.opts if flag.startswith("--")
        )
        for name, child in getattr(command, "commands", {}).items():
            if name not in ("single", "bulk", "submit-all"):
                yield from (name, *names(child))

    known = {
        name for app in (build_app(), installer.app) for name in names(typer.main.get_command(app))
    }
    words = set(re.findall(r"[\w-]+", text_of("commands.md", "google-cloud.md")))
    assert known - words == set()
    assert {
        word for word in re.findall(r"--[\w-]+", text_of("commands.md")) if word.strip("-")
    } <= known


def keys_in(section):
    """Those that stand as code in the first cell of a table's row, or as a key in a sample."""
    cells = re.findall(r"^\| (.*?) \|", section, re.M)
    samples = re.findall(r"^```yaml\n(.*?)^```", section, re.S | re.M)
    return {
        *(key for cell in cells for key in re.findall(r"`([\w.]+)`", cell)),
        *(key for sample in samples for key in re.findall(r"^ *(\w+):", sample, re.M)),
    }


@pytest.mark.parametrize(
    ("model", "page", "heading"),
    [
        (ClusterConfig, "configuration.md", "Top level"),
        (AcceptanceSettings, "configuration.md", "acceptance"),
        (Install, "configuration.md", "install"),
        (Resources, "configuration.md", "resources"),
        (Workloads, "configuration.md", "workloads"),
        (WorkloadSettings, "configuration.md", "workloads"),
        (Container, "platforms.md", "Containers"),
        (Kubeflow, "kubeflow.md", "Settings"),
    ],
)
def test_every_config_key_is_described_in_its_section(model, page, heading):
    [section] = [part for part in text_of(page).split("\n## ") if part.startswith(heading)]
    assert model.model_fields.keys() - keys_in(section) == set()


def test_the_sample_files(install):
    site = install(**H100)
    for language, name, count in (("text", "a.txt", 8), ("yaml", "a.yaml", 36)):
        site.write(name, blocks("docs/job-files.md", language)[0])
        assert len(site.plan(f"-f {name}")) == count
    site.write("hand.json", blocks("docs/verdicts.md", "json")[0])
    assert "missing" in site.call("compare --baseline hand.json", code=3).out
    head = "schema_version: 2\nllmb_install: .\ngpu_type: h100\n"
    site.config.write_text(head + "".join(blocks("docs/configuration.md", "yaml")))
    assert site.call("list").err == ""


@pytest.mark.slow
@pytest.mark.train
def test_adding_a_workload(install, tmp_path):
    page, repo = "docs/adding-a-workload.md", tmp_path / "repo"
    site = install(llmb_repo=str(repo), workloads={"installed": ["finetune_headlines"]})
    files = {"metadata.yaml": blocks(page, "yaml")[0], "train.py": blocks(page, "python")[0]}
    for name, text in files.items():
        site.write(repo / "headlines" / name, text)
    site.write("news.jsonl", '{"article": "It rained all day.", "headline": "Rain"}\n')
    line = blocks(page, "console")[0].removeprefix("llmb-run")
    assert "tokens/s" in site.run(f"{line} --set max_steps=3").out
