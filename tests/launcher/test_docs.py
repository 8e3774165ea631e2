"""The docs are whole: every link, flag and key. tests/release runs their examples."""

import re

import pytest
import typer.main

from llmb_run.cli import install as installer
from llmb_run.cli.main import build_app
from llmb_run.config.cluster.acceptance import AcceptanceSettings
from llmb_run.config.cluster.model import (
    ClusterConfig,
    Container,
    InstallSection,
    Workloads,
    WorkloadSettings,
)
from llmb_run.config.resources import Resources
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings
from support import ROOT, WORKLOADS

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *WORKLOADS.glob("*/README.md")])
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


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
        (InstallSection, "configuration.md", "install"),
        (Resources, "configuration.md", "resources"),
        (Workloads, "configuration.md", "workloads"),
        (WorkloadSettings, "configuration.md", "workloads"),
        (Container, "platforms.md", "Containers"),
        (KubeflowSettings, "kubeflow.md", "Settings"),
    ],
)
def test_every_config_key_is_described_in_its_section(model, page, heading):
    [section] = [part for part in text_of(page).split("\n## ") if part.startswith(heading)]
    assert model.model_fields.keys() - keys_in(section) == set()
