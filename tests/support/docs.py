"""The manual's pages, as they are today and as they were released."""

import re

import pytest

from support import ROOT
from support.releases import released_docs


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def versions_of(name, part=str):
    """For `parametrize`: this part of the page today, and in the release if it differs there."""
    today = ROOT / name
    versions = {"today": part(today.read_text())} if today.exists() else {}
    if (
        name in released_docs()
        and (released := part(released_docs()[name])) not in versions.values()
    ):
        versions["released"] = released
    return [
        pytest.param(text, id=f"{name}-{version}") for version, text in versions.items() if text
    ]


def code_of(text):
    """A page's code blocks without its prose, which may change freely."""
    return "\n".join(re.findall(r"^```\w+\n.*?^```", text, re.S | re.M))


def every_page():
    today = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("workloads/*/README.md")]
    names = {str(path.relative_to(ROOT)) for path in today}
    return sorted(names | {name for name in released_docs() if name.endswith(".md")})


def write_released_examples(folder):
    for name, text in released_docs().items():
        if name.startswith("examples/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
