"""The installer's questions. Enter takes the proposal in brackets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from llmb_run.cli.output import print_out, table
from llmb_run.config.models import as_list
from llmb_run.config.recipe import Recipe
from llmb_run.contract.errors import suggest
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.launch.gpus import find_gpus
from llmb_run.launch.slurm import detect
from llmb_run.site.config_file import InstallSettings
from llmb_run.site.proposal import SCHEDULERS, propose

_OTHER = "other"


def ask_settings(install: Path) -> InstallSettings:
    partitions = {partition.name: partition for partition in detect.partitions()}
    scheduler = _choose("Scheduler", SCHEDULERS, "slurm" if partitions else "local")
    partition, found = None, find_gpus()
    detected: str | None = found.gpu_type if found else CPU
    if scheduler == "slurm":
        partition = _choose("GPU partition", list(partitions), next(iter(partitions), None))
        known = partitions.get(partition)
        # GPUs that we cannot name get no proposal: Enter would take a wrong one.
        detected = known.gpu_type if known else None
        if known and not known.gpus_per_node:
            detected = detected or CPU
    choices = dict.fromkeys([*HARDWARE, CPU, detected or CPU, _OTHER])
    gpu_type = _choose("GPU type", list(choices), detected)
    if gpu_type == _OTHER:
        gpu_type = str(typer.prompt("A name for it")).strip().lower()
    answers = propose(install, scheduler, gpu_type, partition)
    if gpu_type != CPU:
        count = _ask_count("GPUs per node", answers.gpus_per_node)
        answers = replace(answers, gpus_per_node=count)
    if gpu_type not in (CPU, *HARDWARE) and not answers.device_memory_gb:
        answers = replace(answers, device_memory_gb=_ask_count("Memory of one GPU, in GB", None))
    if answers.account:
        answers = replace(answers, account=_choose("Account", detect.accounts(), answers.account))
    if scheduler == "kubeflow":
        answers = replace(
            answers,
            image=typer.prompt(
                "Image with the workloads' libraries (Enter for the default)",
                "",
                show_default=False,
            )
            or None,
        )
    token = typer.prompt(
        "Hugging Face token, for gated models (Enter for none)",
        "",
        hide_input=True,
        show_default=False,
    )
    return replace(answers, hf_token=token.strip() or None)


def ask_workloads(recipes: Sequence[Recipe], installed: Sequence[str]) -> list[str]:
    keys = {str(number): recipe.key for number, recipe in enumerate(recipes, 1)}
    rows = [
        [
            number,
            recipe.key,
            "yes" if recipe.key in installed else "",
            recipe.metadata.general.description or "",
        ]
        for number, recipe in zip(keys, recipes, strict=True)
    ]
    print_out(table(["", "WORKLOAD", "INSTALLED", ""], rows))
    while True:
        reply = typer.prompt(
            "Workloads to add (numbers or names, all, none)", "none" if installed else "all"
        )
        if reply in ("all", "none"):
            return list(keys.values()) if reply == "all" else []
        chosen = [keys.get(word, word) for word in as_list(reply.replace(" ", ","))]
        unknown = [name for name in chosen if name not in keys.values()]
        if not unknown:
            return chosen
        print_out(f"There is no '{unknown[0]}'.{suggest(unknown[0], keys.values())}")


def _ask_count(question: str, default: int | None) -> int:
    """Asks until the answer is at least 1."""
    count = 0
    while count < 1:
        count = typer.prompt(question, default, type=int)
    return count


def _choose(question: str, choices: Sequence[str], default: str | None) -> str:
    """With no choices to offer, any answer will do."""
    while True:
        reply = str(
            typer.prompt(f"{question} ({', '.join(choices)})" if choices else question, default)
        ).strip()
        if reply in choices or not choices:
            return reply
        print_out(f"There is no '{reply}'.{suggest(reply, choices)}")
