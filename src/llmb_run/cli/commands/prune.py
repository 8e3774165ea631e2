"""`llmb-run prune`."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Option

from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.output import error, print_json, print_out, table, warn
from llmb_run.storage.prune.sweep import (
    DEFAULT_AGE,
    KINDS,
    Item,
    PruneFilter,
    Pruning,
    delete_listed,
    find_prunable,
)

_DAY_S = 86_400


@with_option_groups
def prune(
    older_than: Annotated[
        str,
        Option(
            "--older-than", metavar="DURATION", help="Select files older than this, such as 12h."
        ),
    ] = DEFAULT_AGE,
    kinds: Annotated[
        str | None, Option("--kind", metavar="KINDS", help=f"Select any of {', '.join(KINDS)}.")
    ] = None,
    *,
    chosen: RunFilter,
    all_users: Annotated[bool, Option("--all-users", help="Include other users' files.")] = False,
    delete: Annotated[bool, Option("--delete", help="Delete the listed files.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List or delete old files, to free disk space.

    Covers checkpoints, models, traces and unused snapshots. Nothing is deleted without --delete.
    """
    choice = PruneFilter.parse(older_than, kinds, chosen, all_users)
    cluster = load_cluster()
    listed = find_prunable(cluster, choice, warn)
    if not as_json:
        _print_listing(listed, cluster.config.llmb_install)
    outcome = delete_listed(cluster, choice, listed, warn) if delete else listed
    for item in outcome.kept[len(listed.kept) :]:
        warn(f"Kept {_place(item)} after all: {item.reason}.")
    for item in outcome.failed:
        error(f"Could not delete {_place(item)}: {item.reason}")
    if as_json:
        print_json(outcome)
    elif not listed.items:
        print_out(f"Nothing older than {older_than} can be pruned.")
    elif delete:
        print_out(f"Freed {_total(outcome.items)}.")
    else:
        print_out(f"Nothing was deleted. --delete frees {_total(outcome.items)}.")
    raise typer.Exit(2 if outcome.failed else 0)


def _print_listing(listed: Pruning, install: Path) -> None:
    for title, items in (("To delete", listed.items), ("Kept", listed.kept)):
        rows = [
            [
                item.kind,
                item.job_id or "-",
                f"{(time.time() - item.modified_at) / _DAY_S:.0f}d",
                decimal(item.bytes),
                os.path.relpath(_place(item), install),
                item.reason or _remark(item),
            ]
            for item in items
        ]
        if rows:
            print_out(f"{title}:\n{table(['KIND', 'JOB', 'AGE', 'SIZE', 'WHERE', 'NOTE'], rows)}\n")


def _place(item: Item) -> str:
    """Return the item's path, or its paths in a shell's brace notation."""
    if len(item.paths) == 1:
        return str(item.paths[0])
    folder = Path(os.path.commonpath(item.paths))
    names = [str(path.relative_to(folder)) for path in item.paths]
    if len(names) > 2:
        names = [names[0], f"{len(names) - 1} more"]
    return f"{folder}/{{{','.join(names)}}}"


def _remark(item: Item) -> str:
    if item.is_leftover:
        return "left by an interrupted prune"
    return "the job can no longer be resumed" if item.ends_resume else ""


def _total(items: Sequence[Item]) -> str:
    return f"{decimal(sum(item.bytes for item in items))} in {len(items)} item(s)"
