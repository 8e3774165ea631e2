"""The `llmb-install` program, and the questions that it asks."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from llmb_run.cli.app import new_app, run_app
from llmb_run.cli.terminal.output import error, print_err, print_out, table, warn
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.text import as_list
from llmb_run.recipes.setup.runner import SetupOptions
from llmb_run.recipes.setup.session import Stopped
from llmb_run.schedulers.base import scheduler_choices
from llmb_run.schedulers.installer import InstallOptions
from llmb_run.schedulers.preflight import WORKLOAD_FOR_ACCEPT
from llmb_run.site.install import installer as install
from llmb_run.site.install.prepare import lacks_accepts_libraries

app = new_app("Set up an install directory for llmb-run. With no command, it asks questions.")

Folder = Annotated[Path | None, Option("--dir", metavar="DIR", help="Install into DIR.")]
Repo = Annotated[
    Path | None,
    Option(
        "--repo",
        metavar="DIR",
        exists=True,
        file_okay=False,
        help="Also use the recipes in DIR.",
    ),
]
ImportInJob = Annotated[
    bool,
    Option(
        "--import-in-job", help="Import the recipes' images in a job, even if this host has enroot."
    ),
]
SkipTools = Annotated[
    bool,
    Option("--skip-tools", help="Skip the recipes' profiling tools. Only `submit -p` needs them."),
]
_PROGRESS = install.InstallProgress(
    on_fetch=lambda target: print_err(f"Preparing {target}"),
    on_failure=lambda failure: error(failure.message),
    on_step=lambda text: print_err(f"  {text}"),
)


@app.callback(invoke_without_command=True)
def _interactive(
    context: typer.Context,
    folder: Folder = None,
    repo: Repo = None,
    import_in_job: ImportInJob = False,
    skip_tools: SkipTools = False,
) -> None:
    if context.invoked_subcommand:
        if repo or import_in_job or skip_tools:
            raise UserError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    if not sys.stdin.isatty():
        raise UserError("There is no terminal to ask questions on. Use `llmb-install express`.")
    folder = folder or Path(typer.prompt("Install directory", str(install.default_folder())))
    path = install.config_path(folder)
    if path.exists():
        print_out(f"Keeping {path} and adding to it.")
    cluster = install.set_up_by_asking(folder, TerminalPrompt(), warn)
    with _installing(cluster, repo) as installer:
        catalog = installer.catalog
        names = _ask_workloads(install.installable(catalog), catalog.installed_keys)
        fetch = False
        if names:
            fetch = typer.confirm("Fetch their libraries, models and data now?", default=True)
        setup = SetupOptions(import_in_job, skip_tools)
        outcome = installer.add_workloads(names, fetch, _PROGRESS, setup)
    _finish(cluster, outcome, fetch)


@app.command()
def express(
    path: Annotated[Path | None, Argument(metavar="DIR", help="The same as --dir.")] = None,
    folder: Folder = None,
    scheduler: Annotated[
        str | None,
        Option("--scheduler", metavar="NAME", help=f"Use this scheduler: {scheduler_choices()}."),
    ] = None,
    gpu_type: Annotated[
        str | None,
        Option("--gpu-type", metavar="TYPE", help="Set the GPU type, such as h100, or cpu."),
    ] = None,
    gpus_per_node: Annotated[
        int | None,
        Option("--gpus-per-node", min=1, metavar="N", help="Set the number of devices per node."),
    ] = None,
    account: Annotated[
        str | None, Option("--account", metavar="NAME", help="Use this Slurm account.")
    ] = None,
    partition: Annotated[
        str | None,
        Option(
            "--partition", metavar="NAME", help="Use this Slurm partition, or several with commas."
        ),
    ] = None,
    repo: Repo = None,
    workloads: Annotated[
        str | None,
        Option(
            "-w",
            "--workloads",
            metavar="KEYS",
            help="Fetch the libraries, models and data of these comma-separated workloads, or of "
            "`all`. Default: fetch nothing.",
        ),
    ] = None,
    import_in_job: ImportInJob = False,
    skip_tools: SkipTools = False,
) -> None:
    """Set up without questions. Options that you omit are detected."""
    if path and folder:
        raise UserError("The install directory is given twice. Use either --dir or the argument.")
    options = InstallOptions(
        scheduler=scheduler.lower() if scheduler else None,
        gpu_type=gpu_type.lower() if gpu_type else None,
        gpus_per_node=gpus_per_node,
        account=account,
        partition=partition,
        repo=repo,
    )
    cluster = install.set_up(path or folder or install.default_folder(), options, warn)
    with _installing(cluster, repo) as installer:
        if workloads in (None, "all"):
            names = [recipe.key for recipe in install.installable(installer.catalog)]
        else:
            names = as_list(workloads)
        setup = SetupOptions(import_in_job, skip_tools)
        outcome = installer.add_workloads(names, bool(workloads), _PROGRESS, setup)
    _finish(cluster, outcome, bool(workloads))


@contextmanager
def _installing(cluster: Cluster, repo: Path | None) -> Iterator[install.Installer]:
    try:
        with install.installing(cluster, repo, warn) as installer:
            yield installer
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # after SIGHUP there is no terminal
            print_err("Interrupted. Nothing is left running. Run the same command to continue.")
        raise typer.Exit(stop.exit_code if isinstance(stop, Stopped) else 130) from None


def _finish(cluster: Cluster, outcome: install.InstallOutcome, fetch: bool) -> NoReturn:
    print_out(f"The config is {outcome.config_path}.")
    if outcome.failures:
        failed = ", ".join(failure.target for failure in outcome.failures)
        error(f"Not ready: {failed}. Fix the problem, then run the same command to continue.")
    if not fetch:
        print_out(
            "For offline nodes, fetch models and data first: llmb-install express --workloads "
            "KEY,..."
        )
    steps = {f"cd {shlex.quote(str(outcome.config_path.parent))}": ""}
    if lacks_accepts_libraries(cluster):
        steps[f"llmb-install express --workloads {WORKLOAD_FOR_ACCEPT}"] = "install torch"
    steps["llmb-run doctor"] = "check the set-up"
    steps["llmb-run accept"] = "test every node and the fabric"
    print_out("Next:")
    for command, purpose in steps.items():
        print_out(f"  {command}  # {purpose}" if purpose else f"  {command}")
    raise typer.Exit(1 if outcome.failures else 0)


def main() -> None:
    """Run `llmb-install` with this process's arguments."""
    run_app(app, "llmb-install", sys.argv[1:])


class TerminalPrompt:
    """The `Prompt` of `llmb-install`."""

    def choose(self, question: str, choices: Sequence[str], default: str | None) -> str:
        if choices:
            question = f"{question} ({', '.join(choices)})"
        while True:
            reply = str(typer.prompt(question, default)).strip()
            if reply in choices or not choices:
                return reply
            print_out(f"There is no '{reply}'.{suggest(reply, choices)}")

    def count(self, question: str, default: int | None) -> int:
        count = 0
        while count < 1:
            count = typer.prompt(question, default, type=int)
        return count

    def optional_text(self, question: str, hidden: bool = False) -> str | None:
        reply = str(typer.prompt(question, "", hide_input=hidden, show_default=False))
        return reply.strip() or None


def _ask_workloads(recipes: Sequence[Recipe], installed: Sequence[str]) -> list[str]:
    """Show the workloads, and return the keys of those that the user chooses."""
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
        if reply == "all":
            return list(keys.values())
        if reply == "none":
            return []
        chosen = [keys.get(word, word) for word in as_list(reply.replace(" ", ","))]
        unknown = [name for name in chosen if name not in keys.values()]
        if not unknown:
            return chosen
        print_out(f"There is no '{unknown[0]}'.{suggest(unknown[0], keys.values())}")
