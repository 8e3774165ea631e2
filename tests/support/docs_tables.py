"""The manual's tables of flags and config keys. `scripts/docs-tables` writes them.

A page asks for one with the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a
key of `tables()`.
"""

import re
from collections import Counter
from functools import cache
from typing import Literal, NamedTuple, get_args, get_origin

import typer.main

from llmb_run.cli import install as installer
from llmb_run.cli.main import build_app
from llmb_run.config.cluster.acceptance import AcceptanceSettings
from llmb_run.config.cluster.model import ClusterConfig, Container, WorkloadSettings
from llmb_run.config.cluster.schedulers import WITH_SETTINGS, settings_class
from llmb_run.config.models import Model
from llmb_run.config.resources import Resources
from support import ROOT
from support.docs_figures import peaks, reference_figures

BLOCK = re.compile(r"^(<!-- generated: (\S+) -->\n).*?^(<!-- end -->)$", re.S | re.M)
# A flag that this many commands have, with the same help text, is described once.
SHARED_FROM = 3
# The page that explains each command.
TOPICS = {
    "accept": "acceptance.md",
    "health": "health.md",
    "cluster gcp": "google-cloud.md",
    "list": "workloads.md",
    "submit": "workloads.md",
    "tune": "tuning.md",
    "jobs resume": "reliability.md",
    "report": "verdicts.md",
    "compare": "verdicts.md",
    "triage": "monitoring.md",
    "history": "history.md",
    "estimate": "estimating.md",
    "prune": "pruning.md",
    "llmb-install": "installing.md",
}
# The parts of the config that have a table of their own.
SECTIONS = {
    "config": ClusterConfig,
    "config.acceptance": AcceptanceSettings,
    "config.container": Container,
    "config.resources": Resources,
    "config.workload": WorkloadSettings,
    **{f"config.{name}": settings_class(name) for name in WITH_SETTINGS},
}


class Row(NamedTuple):
    names: tuple[str, ...]
    meaning: str


def row(names, text, default, is_required):
    if not text:
        raise ValueError(f"{names[0]} has no description. Give it one in the code.")
    words = text.replace("\b", "").split()
    if is_required:
        words.append("Required.")
    elif default and not isinstance(default, bool) and "Default" not in text:
        words.append(f"Default: `{default}`.")
    return Row(tuple(names), " ".join(words))


def table(heading, rows):
    lines = [f"{heading} | Meaning", "---|---"]
    for names, meaning in rows:
        cells = ", ".join(f"`{name}`" for name in names), meaning
        lines.append(" | ".join(cell.replace("|", "\\|") for cell in cells))
    return "\n".join(lines)


def commands_in(group, prefix=""):
    """Yield each command that the help recommends, with its name, in the order of the help."""
    for name, command in group.commands.items():
        if command.hidden or command.help.startswith("Deprecated"):
            continue
        if hasattr(command, "commands"):
            yield from commands_in(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def flag_row(param):
    text = param.help
    annotation = param.type_descriptor.annotation
    if get_origin(annotation) is Literal:
        text += f" Choices: {', '.join(get_args(annotation))}."
    return row(param.opts, text, param.default, param.required)


def is_flag(param):
    return param.opts[0].startswith("-")


def flags_of(command):
    return [flag_row(param) for param in command.params if is_flag(param) and not param.hidden]


def command_tables():
    install = typer.main.get_command(installer.app)
    commands = {
        **dict(commands_in(typer.main.get_command(build_app()))),
        "llmb-install": install,
        **dict(commands_in(install, "llmb-install ")),
    }
    flags = {name: flags_of(command) for name, command in commands.items()}
    uses = Counter(flag for rows in flags.values() for flag in rows)
    # Of two meanings of one name, only the commoner is shared.
    commonest = {flag.names: flag for flag, _ in reversed(uses.most_common())}
    shared = [flag for flag in uses if uses[flag] >= SHARED_FROM and commonest[flag.names] == flag]
    parts = ["## Shared flags", table("Flag", shared)]
    for name, command in commands.items():
        sentences = command.help.partition("\n\n")[0].split()
        if name in TOPICS:
            sentences.append(f"See [{TOPICS[name]}]({TOPICS[name]}).")
        for param in command.params:
            if not is_flag(param):
                sentences.append(f"`{param.metavar or param.name.upper()}`: {param.help}")
        taken = [flag.names[0] for flag in flags[name] if flag in shared]
        own = [flag for flag in flags[name] if flag not in shared]
        if taken:
            listed = ", ".join(f"`{each}`" for each in taken)
            sentences.append(f"Takes {listed}{', and:' if own else '.'}")
        parts += [f"## {name}", " ".join(sentences), *([table("Flag", own)] if own else [])]
    return "\n\n".join(parts)


def keys_of(model, prefix=""):
    """Yield a row for each key, and for those below it. A section with its own table has none."""
    for name, field in model.model_fields.items():
        if model is ClusterConfig and f"config.{name}" in SECTIONS:
            continue
        inner = field.annotation
        is_section = type(inner) is type(Model) and inner not in SECTIONS.values()
        if is_section:
            yield from keys_of(inner, f"{prefix}{name}.")
        else:
            default = None if field.default_factory else field.default
            yield row([prefix + name], field.description, default, field.is_required())


@cache
def tables():
    keys = {name: table("Key", keys_of(model)) for name, model in SECTIONS.items()}
    figures = {"references": reference_figures(), "peaks": peaks()}
    return {"commands": command_tables(), **keys, **figures}


def filled(text):
    """Return a page with its generated blocks up to date."""

    def fill(block):
        start, name, end = block.groups()
        if name not in tables():
            raise ValueError(f"There is no table '{name}'. Use one of: {', '.join(tables())}.")
        return f"{start}\n{tables()[name]}\n\n{end}"

    return BLOCK.sub(fill, text)


def stale_pages():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    return [page for page in pages if filled(text := page.read_text()) != text]


if __name__ == "__main__":
    for page in stale_pages():
        page.write_text(filled(page.read_text()))
        print(f"Updated {page.relative_to(ROOT)}")
