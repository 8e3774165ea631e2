"""Listing and deleting old checkpoints, models, traces and code snapshots that nothing needs."""

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_args

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.durations import duration_flag
from llmb_run.contract.errors import SystemFailure, UserError, Warn, suggest
from llmb_run.contract.files import write_atomically
from llmb_run.contract.text import as_list
from llmb_run.report.filters import Filter
from llmb_run.runs import artifacts
from llmb_run.runs.artifacts import Kind
from llmb_run.runs.attempts import has_claim_since
from llmb_run.runs.record import read_record
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import stored_snapshots
from llmb_run.runs.store import Store
from llmb_run.schedulers.commands import login_name
from llmb_run.storage.prune.needs import (
    IN_PROGRESS_S,
    Needs,
    is_resumable,
    last_active,
    why_maybe_live,
)

DEFAULT_AGE = "30d"
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class PruneFilter:
    """What may be pruned."""

    # Only items unchanged since this time, in seconds since the epoch.
    cutoff: float
    kinds: Sequence[Kind]
    runs: Filter
    all_users: bool

    @classmethod
    def parse(
        cls,
        older_than: timedelta | str = DEFAULT_AGE,
        kinds: str | Sequence[str] | None = None,
        runs: Filter | None = None,
        all_users: bool = False,
    ) -> "PruneFilter":
        age_s = duration_flag("--older-than", older_than, may_be_months=True)
        runs = runs or Filter()
        names = as_list(kinds)
        if kinds is not None and not names:
            raise UserError(f"--kind is empty. Give one or more of {', '.join(KINDS)}.")
        for name in names or []:
            if name not in KINDS:
                hint = suggest(name, KINDS)
                raise UserError(f"--kind takes {', '.join(KINDS)}, not '{name}'.{hint}")
        chosen = [kind for kind in KINDS if not names or kind in names]
        if runs != Filter() and "snapshots" in chosen:
            if names:
                raise UserError("Snapshots are shared by runs. Prune them without filters.")
            chosen.remove("snapshots")
        return cls(time.time() - age_s, chosen, runs.with_acceptance(), all_users)


@dataclass(frozen=True, kw_only=True)
class Item:
    """A snapshot, or one run's files of one kind."""

    kind: Kind
    paths: list[Path]
    bytes: int
    # When it last changed or was used, in seconds since the epoch.
    modified_at: float
    job_id: str | None = None
    run_id: str | None = None
    # Once it is deleted, `jobs resume` can no longer continue its job.
    ends_resume: bool = False
    # An interrupted prune had begun to delete it.
    is_leftover: bool = False
    # Why it is kept, or why deleting it failed.
    reason: str | None = None


@dataclass(frozen=True)
class Pruning:
    """The items that are old enough: deletable or deleted, kept, and failed to delete."""

    deleted: bool = False
    items: list[Item] = field(default_factory=list)
    kept: list[Item] = field(default_factory=list)
    failed: list[Item] = field(default_factory=list)


def find_prunable(cluster: Cluster, choice: PruneFilter, warn: Warn) -> Pruning:
    """List what is old enough. Nothing is deleted."""
    needs = Needs(cluster, choice.cutoff, warn)
    found = _with_needs(list(_Finder(cluster, choice, needs, warn).items()), needs)
    return Pruning(
        items=[item for item in found if item.reason is None],
        kept=[item for item in found if item.reason is not None],
    )


def delete_listed(cluster: Cluster, choice: PruneFilter, listed: Pruning, warn: Warn) -> Pruning:
    """Delete a listing's items, except those that have come into use since it was made."""
    if not listed.items:
        return replace(listed, deleted=True)
    needs = Needs(cluster, choice.cutoff, warn)
    boundary = artifacts.Boundary(cluster.config.llmb_install)
    outcome = Pruning(deleted=True, kept=list(listed.kept))
    # Deleting takes minutes, so move folders to the trash first, where no new job can read them.
    withdrawn: list[tuple[Item, list[Path]]] = []
    # Newest first, so that an adapter that cannot be deleted still has its base model.
    for item in reversed(_with_needs(listed.items, needs)):
        run = needs.run_of(item.run_id, item.job_id, item.paths[0])
        try:
            if reason := item.reason or _why_outside(item.paths, boundary):
                raise _InUse(reason)
            if item.is_leftover:
                paths = item.paths
            elif run is None:
                paths = _withdraw_snapshot(item)
            else:
                paths = _withdraw(item, run, needs)
        except _InUse as error:
            outcome.kept.append(replace(item, reason=str(error)))
        except (UserError, OSError) as error:
            outcome.failed.append(_failed(item, error))
        else:
            withdrawn.append((item, paths))
            continue
        if run:
            needs.keep(run, item.paths)
    for item, paths in reversed(withdrawn):
        try:
            for path in paths:
                _remove(path)
        except OSError as error:
            outcome.failed.append(_failed(item, error))
        else:
            outcome.items.append(item)
    return outcome


def _with_needs(items: Sequence[Item], needs: Needs) -> list[Item]:
    """Return the items, with a reason on each that is needed. A kept item may keep others."""
    settled = list(items)
    free = {
        index: needs.run_of(item.run_id, item.job_id, item.paths[0])
        for index, item in reversed(list(enumerate(items)))
        if item.reason is None and not item.is_leftover
    }
    if free:
        needs.gather({path for index, run in free.items() if run for path in items[index].paths})
    while free:
        count = len(free)
        for index, run in list(free.items()):
            if reason := _why_needed(items[index], run, needs):
                settled[index] = replace(items[index], reason=reason)
                del free[index]
                if run:
                    needs.keep(run, items[index].paths)
        if len(free) == count:
            break
    return settled


def _why_needed(item: Item, run: Run | None, needs: Needs) -> str | None:
    if item.run_id is None:
        return needs.why_code_needed(item.paths[0])
    if run is None:
        return "its job has been resumed, or its record has changed"
    return why_maybe_live(run) or needs.why_needed(run, item.paths, item.kind != "traces")


def _why_outside(paths: Sequence[Path], boundary: artifacts.Boundary) -> str | None:
    return next(filter(None, map(boundary.why_outside, paths)), None)


class _Finder:
    """Finds the items that are old enough, and any reason other than a referrer to keep them."""

    def __init__(self, cluster: Cluster, choice: PruneFilter, needs: Needs, warn: Warn) -> None:
        self._store = Store(cluster.config.llmb_install)
        self._choice = choice
        self._needs = needs
        self._warn = warn
        self._boundary = artifacts.Boundary(self._store.install)
        self._login_name = login_name()
        self._outputs = Counter(run.output_dir for run in needs.runs)
        self._above_outputs = {parent for folder in self._outputs for parent in folder.parents}

    def items(self) -> Iterator[Item]:
        for run in self._choice.runs.apply(self._needs.runs):
            for kind in self._choice.kinds:
                with self._skipping_errors():
                    yield from self._of_run(run, kind)
        if "snapshots" in self._choice.kinds:
            with self._skipping_errors():
                yield from self._leftovers(self._store.private / "code", "snapshots")
            for folder in stored_snapshots(self._store.private):
                with self._skipping_errors():
                    yield from self._of_snapshot(folder)

    def _of_run(self, run: Run, kind: Kind) -> Iterator[Item]:
        if kind == "snapshots":
            return
        for leftover in self._leftovers(run.dir, kind):
            yield replace(leftover, job_id=run.record.job_id, run_id=run.record.id)
        if run.record.submitted_at > self._choice.cutoff:
            return
        paths = artifacts.paths_of(run, kind) if run.native else self._of_recipe(run, kind)
        if not paths:
            return
        usage = artifacts.usage_of(paths)
        modified_at = max(usage.modified_at, last_active(run))
        if modified_at > self._choice.cutoff:
            return
        reason = why_maybe_live(run) or _why_outside(paths, self._boundary)
        yield Item(
            kind=kind,
            paths=paths,
            bytes=usage.bytes,
            modified_at=modified_at,
            job_id=run.record.job_id,
            run_id=run.record.id,
            ends_resume=kind == "checkpoints" and is_resumable(run),
            reason=reason or self._why_protected(run, kind) or usage.obstacle,
        )

    def _of_recipe(self, run: Run, kind: Kind) -> list[Path]:
        """Return an outside recipe's files, if this run has its own folder inside the install."""
        folder = run.output_dir
        experiments = self._store.workload_dir(run.record.workload) / "experiments"
        is_inside = experiments.resolve() in folder.resolve().parents
        if not is_inside or self._outputs[folder] > 1 or folder in self._above_outputs:
            return []
        return artifacts.paths_of_recipe(folder, kind)

    def _why_protected(self, run: Run, kind: Kind) -> str | None:
        if not run.native and kind == "checkpoints":
            return "an outside recipe's later jobs may load it"
        if run.record.user not in (None, self._login_name) and not self._choice.all_users:
            return f"it belongs to {run.record.user}; --all-users includes it"
        return self._why_not_ours(run.dir)

    def _why_not_ours(self, folder: Path) -> str | None:
        if self._choice.all_users or folder.stat().st_uid == os.getuid():
            return None
        return "it belongs to another user; --all-users includes it"

    def _of_snapshot(self, folder: Path) -> Iterator[Item]:
        used_at = folder.lstat().st_mtime
        if used_at > self._choice.cutoff or folder.name in self._needs.recent_snapshots:
            return
        usage = artifacts.usage_of([folder])
        reason = self._boundary.why_outside(folder) or usage.obstacle or self._why_not_ours(folder)
        if reason is None and time.time() - used_at < IN_PROGRESS_S:
            reason = "a submission used it within the last hour"
        yield Item(
            kind="snapshots", paths=[folder], bytes=usage.bytes, modified_at=used_at, reason=reason
        )

    def _leftovers(self, parent: Path, kind: Kind) -> Iterator[Item]:
        if paths := list(artifacts.trash_in(parent, kind)):
            usage = artifacts.usage_of(paths)
            yield Item(
                kind=kind,
                paths=paths,
                bytes=usage.bytes,
                modified_at=usage.modified_at,
                is_leftover=True,
                reason=_why_outside(paths, self._boundary) or usage.obstacle,
            )

    @contextlib.contextmanager
    def _skipping_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # a job or another prune is changing it
        except OSError as error:
            self._warn(f"Not pruned: {SystemFailure.of(error)}")


class _InUse(Exception):
    """An item has come into use since it was listed."""


def _withdraw(item: Item, run: Run, needs: Needs) -> list[Path]:
    """Check a run's item again, move it to the trash, and return the paths to delete."""
    if reason := _why_needed(item, run, needs):
        raise _InUse(reason)
    usage = artifacts.usage_of(item.paths)
    if usage.obstacle or usage.modified_at > item.modified_at:
        raise _InUse(usage.obstacle or "it has changed since it was listed")
    with _blocking_resume(run) if item.ends_resume else contextlib.nullcontext():
        stored = read_record(run.dir)
        if stored.job_id != run.record.job_id or has_claim_since(run, time.time() - IN_PROGRESS_S):
            raise _InUse("its job is being resumed")
        if item.kind == "traces":
            return item.paths
        return [artifacts.move_to_trash(path, item.kind) for path in item.paths]


@contextlib.contextmanager
def _blocking_resume(run: Run) -> Iterator[None]:
    """Write the note that stops `jobs resume`, and remove it if the checkpoints stay after all.

    `jobs resume` makes its claim and then looks for the note. We write the note and then look for
    a claim, so at least one of the two sees the other.
    """
    note = artifacts.pruning_note(run)
    note.parent.mkdir(exist_ok=True)
    write_atomically(note, f"Pruned on {datetime.now():%Y-%m-%d}.\n", durable=True)
    try:
        yield
    except BaseException:
        if (run.dir / "checkpoints").exists():
            note.unlink(missing_ok=True)
        raise


def _withdraw_snapshot(item: Item) -> list[Path]:
    [folder] = item.paths
    if folder.stat().st_mtime == item.modified_at:
        trash = artifacts.move_to_trash(folder, "snapshots")
        # A submission touches the folder, and recreates it only if it is already gone.
        if trash.stat().st_mtime == item.modified_at or folder.exists():
            return [trash]
        trash.rename(folder)
    raise _InUse("a submission has just used it")


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another prune deleted it first
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _failed(item: Item, error: UserError | OSError) -> Item:
    problem = SystemFailure.of(error) if isinstance(error, OSError) else error
    return replace(item, reason=str(problem))
