"""Finding out whether a run's files or a code snapshot are still needed, and by what."""

import os
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.workload.catalog import metadata_files
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import folders_in, read_stored_bytes
from llmb_run.contract.records.events import EVENTS_FILE
from llmb_run.contract.records.spec import SPEC_FILE
from llmb_run.jobs.tally import doubt_about
from llmb_run.jobs.tracking import by_scheduler, refresh
from llmb_run.report.selection import time_of_batch
from llmb_run.report.standing import acceptance_folders
from llmb_run.runs import ledger
from llmb_run.runs.artifacts import PRUNED_DIR, RESULT_FOLDERS, has_checkpoint, pruning_note
from llmb_run.runs.attempts import is_being_sent
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import EXIT_FILE, NOT_SUBMITTED, PURGED, Run
from llmb_run.runs.snapshot import snapshots_named_in
from llmb_run.runs.store import Damage, Store, with_results
from llmb_run.schedulers.base import scheduler_of
from llmb_run.storage.prune.files import (
    entries_in_install,
    entries_of,
    read_any_json,
    record_texts,
    texts_in,
    texts_of_job_file,
)
from llmb_run.storage.prune.references import References, Referrer
from llmb_run.storage.prune.referrers import note_files, read_note

# A submission or a resume that has begun is assumed to be in progress for this long.
IN_PROGRESS_S = 3600
# However short --older-than is, a model that a nightly or weekly job reads is in use.
_MIN_RECENT_S = 7 * 86_400


def why_maybe_live(run: Run) -> str | None:
    """Return why the job may be running now or soon, or None if it has ended for good."""
    status = run.status
    if doubt := doubt_about(run, with_advice=False):
        return doubt.rstrip(".")
    job = f"job {run.record.job_id}"
    if not status.ended:
        return f"{job} is {status.state}"
    if status.requeueable:
        return f"{job} can still be requeued"
    if status.state == PURGED:
        return f"{job} has no recorded end"
    return None


def is_resumable(run: Run) -> bool:
    return run.native and run.failed and not pruning_note(run).exists()


def last_active(run: Run) -> float:
    """Return when the run was last active, which may be weeks after it was submitted."""
    files = (run.dir / EXIT_FILE, run.dir / EVENTS_FILE, run.log)
    return max([run.record.submitted_at, *map(_modified_at, files)])


class Needs:
    """The install's current runs, and the paths that anything in use refers to."""

    def __init__(self, cluster: Cluster, cutoff: float, warn: Warn) -> None:
        """A run that was submitted after `cutoff` keeps its snapshot in use."""
        self._cluster = cluster
        self._warn = warn
        self._store = Store(cluster.config.llmb_install)
        self._recent = min(cutoff, time.time() - _MIN_RECENT_S)
        self._references = References(self._store.install, cluster.config.environment, warn)
        self._runs_read: set[Run] = set()
        self._snapshots: dict[str, str] = {}
        self.recent_snapshots: set[str] = set()
        # A job that may be live and whose snapshot is unknown.
        self._unknown_code: str | None = None

        records = with_results(self._store.load(warn), warn)
        self._damaged = [*records.damaged, *refresh(records.runs, cluster, warn)]
        unusable = {damage.run for damage in self._damaged}
        self.runs = [run for run in records.runs if run not in unusable]
        self._by_attempt: dict[tuple[str | None, str | None], list[Run]] = {}
        for run in self.runs:
            self._by_attempt.setdefault((run.record.id, run.record.job_id), []).append(run)
            if run.record.submitted_at > cutoff and not (why_maybe_live(run) or is_resumable(run)):
                self.recent_snapshots |= snapshots_named_in(self._script_of(run))

    def run_of(self, run_id: str | None, job_id: str | None, path: Path) -> Run | None:
        """Return the run that owns this file. With links or copies, a run has several places."""
        for run in self._by_attempt.get((run_id, job_id), []):
            if path.is_relative_to(run.dir) or path.is_relative_to(run.output_dir):
                return run
        return None

    def gather(self, candidates: Collection[Path]) -> None:
        """Read every referrer. A run's folders count as referrers unless they are `candidates`."""
        # The first referrer of a path is shown as the reason, so live jobs come first.
        for run in self.runs:
            self._add_if_live(run)
        self._add_deleted(ledger.deleted_runs(self._store.install))
        for damage in self._damaged:
            self._add_damage(damage)
        self._add_files()
        for run in reversed(self.runs):
            if run.status.state != NOT_SUBMITTED and self._is_recent(run):
                self._add_inputs(run, f"the recent {_job(run)}")
            self._add_kept_folders(run, candidates)
        self._add_batches()
        self._add_tunings()
        self._add_acceptances()
        for run in self.runs:
            if baseline := self._references.run_ids.get(run.record.id):
                self._add_inputs(run, f"{_job(run)} (in {baseline})")

    def keep(self, run: Run, paths: Sequence[Path]) -> None:
        """Record that these candidates are kept after all, and keep what they depend on."""
        for path in paths:
            if path.name in RESULT_FOLDERS:
                self._references.add_result(path)
                # A full model needs no base. Otherwise a chain of fine-tunes could never be pruned.
                if run.record.params.get("adapter", "none") != "none":
                    self._add_inputs(run, f"the kept adapter of {_job(run)}")

    def why_needed(self, run: Run, paths: Sequence[Path], is_input: bool) -> str | None:
        """Return why one of these paths of a run is needed, or None if none is.

        `is_input` is true for the kinds of file that jobs read.
        """
        # These do not count: every job refers to the install, and a recipe to its workload folder.
        top = self._store.workload_dir(run.record.workload) / ("" if run.native else "experiments")
        for path in paths:
            if who := self._references.who_names(path, top):
                return f"{who} refers to it"
        if is_input and self._references.unknown:
            return f"{self._references.unknown} may need it"
        return None

    def why_code_needed(self, snapshot: Path) -> str | None:
        if who := self._snapshots.get(snapshot.name):
            return f"{who} needs it"
        if who := self._references.who_names(snapshot, snapshot):
            return f"{who} refers to it"
        return f"{self._unknown_code} may need it" if self._unknown_code else None

    def _is_recent(self, run: Run) -> bool:
        return run.record.submitted_at > self._recent or last_active(run) > self._recent

    def _add_if_live(self, run: Run) -> None:
        if run.status.state == NOT_SUBMITTED and not is_being_sent(run, IN_PROGRESS_S):
            return
        if run.status.state == NOT_SUBMITTED or why_maybe_live(run):
            who = f"{_job(run)} ({run.status.state})"
            script = self._script_of(run)
            self._add_code(who, script)
            self._add_inputs(run, who)
            if run.native and not script:
                self._unknown_code = who
        elif is_resumable(run):
            who = f"{_job(run)} (resumable)"
            self._add_code(who, self._script_of(run))
            if has_checkpoint(run):
                self._add_inputs(run, who)

    def _add_inputs(self, run: Run, who: str) -> None:
        """Add the paths in a run's record, and in its script, which has the config's mounts too."""
        if run in self._runs_read:
            return
        self._runs_read.add(run)
        script = ""
        if path := self._script_path(run):
            with self._references.reading(path):
                script = os.fsdecode(read_stored_bytes(path))
        self._add_job(who, run.dir, record_texts(run.record), script)

    def _add_job(self, who: str, folder: Path, texts: Iterable[str], script: str) -> None:
        referrer = Referrer(who, str(folder), home=self._references.real(folder))
        self._references.add_texts(referrer, filter(_may_be_path, texts))
        # Without the run's folder and snapshot, most lines repeat between jobs and are read once.
        for ending in "/ \n":
            script = script.replace(f"{folder}{ending}", f".{ending}")
        for name in snapshots_named_in(script):
            script = script.replace(f"/code/{name}", "/code")
        lines = [line for line in script.splitlines() if "/" in line]
        self._references.add_texts(replace(referrer, uses_folders=False), lines)

    def _add_kept_folders(self, run: Run, candidates: Collection[Path]) -> None:
        for entry in entries_of(run.dir):
            if entry.is_symlink() or entry.name.startswith("base"):
                self._references.add_entry(entry)
            if run.native and entry.name != PRUNED_DIR and os.path.isdir(entry):  # noqa: PTH112
                folder = Path(entry.path)
                if folder not in candidates:
                    self._references.add_result(folder)
                    if entry.name in RESULT_FOLDERS:
                        self._add_inputs(run, f"{_job(run)} (its {entry.name} folder is kept)")

    def _add_damage(self, damage: Damage) -> None:
        """Add a damaged run. Its job may be live, and its other files may show what it needs."""
        who = f"the unreadable {damage.path}"
        entries = entries_of(damage.path)
        paths = [Path(entry.path) for entry in entries if entry.name.endswith((".sh", ".sbatch"))]
        scripts = "\n".join(map(_text_of, paths))
        self._add_code(who, scripts)
        inputs = list(record_texts(damage.run.record)) if damage.run else _spec_texts(damage.path)
        if damage.run is None or damage.run.native:
            if not snapshots_named_in(scripts):
                self._unknown_code = who
            if not (inputs and scripts):
                self._references.unknown = who
        self._add_job(who, damage.path, inputs, scripts)
        for entry in entries:
            if entry.name in RESULT_FOLDERS and os.path.isdir(entry):  # noqa: PTH112
                self._references.add_result(Path(entry.path))

    def _add_deleted(self, copies: Sequence[Run]) -> None:
        """Add the jobs that are still running although their directories were deleted."""
        for scheduler, group in by_scheduler(copies, self._cluster, self._warn):
            for copy, status in zip(group, scheduler.poll(group), strict=True):
                if not status.ended:
                    who = f"job {status.job_id} ({status.state}, its directory deleted)"
                    self._add_job(who, copy.origin or copy.dir, record_texts(copy.record), "")
                    self._unknown_code = who

    def _add_files(self) -> None:
        """Add the config, its recipes, the remembered files, and the files in the install."""
        references, install = self._references, self._store.install
        repo = self._cluster.config.llmb_repo
        for path in (self._cluster.path, *(metadata_files(repo) if repo else ())):
            references.read_file(str(path), texts_of_job_file)
        for path in note_files(self._store):
            with references.reading(path):
                note = read_note(path)
                references.read_file(note.path, partial(note.texts, recent=self._recent))
        for entry in entries_in_install(install, repo):
            references.add_entry(entry, any_name=Path(entry.path).parent == install)

    def _add_batches(self) -> None:
        """Add the jobs that `submit --resume` could send: unsent ones, and recent failed ones."""
        failed = {run.dir for run in self.runs if run.failed}
        users = set()
        for folder in Batch.folders(self._store):
            with self._references.reading(folder):
                batch = Batch(folder)
                is_last = batch.uid not in users
                users.add(batch.uid)
                is_recent = time_of_batch(batch.id) > self._recent
                for identity, job in batch.jobs.items():
                    texts = list(filter(_may_be_path, texts_in(job)))
                    if not texts:
                        continue
                    sent = [path for path in batch.run_dirs(identity) if path.exists()]
                    if len(sent) < job["count"]:
                        self._add_plan(f"batch {batch.id} (not all sent)", texts)
                    elif (is_last or is_recent) and not failed.isdisjoint(sent):
                        self._add_plan(f"batch {batch.id} (resumable)", texts)

    def _add_tunings(self) -> None:
        """Add the recent tunings and each user's last, which `tune --resume` takes at any age."""
        for folder in folders_in(self._store.private / "tunings"):
            paths = sorted(folder.glob("[!.]*.json"))
            for path in paths:
                if path == paths[-1] or _modified_at(path) > self._recent:
                    with self._references.reading(path):
                        self._add_plan(f"the tuning {path.stem}", read_any_json(path))

    def _add_acceptances(self) -> None:
        """Add acceptances that are recent or unfinished, and the last, which can be retested."""
        folders = acceptance_folders(self._store.install)
        for folder in folders:
            with self._references.reading(folder):
                attempt = AcceptanceAttempt(folder)
                is_recent = _modified_at(folder) > self._recent
                if folder == folders[-1] or is_recent or not attempt.finished_at:
                    self._add_plan(f"the acceptance {attempt.id}", attempt.request.overrides)

    def _add_plan(self, who: str, data: object) -> None:
        """Add the paths in the settings of jobs that may still be submitted."""
        texts = filter(_may_be_path, texts_in(data))
        self._references.add_texts(Referrer(who, str(self._store.install)), texts)

    def _add_code(self, who: str, script: str) -> None:
        self._snapshots |= dict.fromkeys(snapshots_named_in(script), who)

    def _script_path(self, run: Run) -> Path | None:
        if not run.native:
            return None
        return run.dir / scheduler_of(run, self._cluster, self._warn).script_name

    def _script_of(self, run: Run) -> str:
        path = self._script_path(run)
        return _text_of(path) if path else ""


def _job(run: Run) -> str:
    return f"job {run.record.job_id}" if run.record.job_id else f"a job of {run.label}"


def _may_be_path(text: str) -> bool:
    return "/" in text or "$" in text or "\\" in text or "%" in text


def _modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _spec_texts(folder: Path) -> list[str]:
    """Return the strings in a run's spec, or none if it cannot be read."""
    try:
        return list(texts_in(read_any_json(folder / SPEC_FILE)))
    except (UserError, OSError):
        return []


def _text_of(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(read_stored_bytes(path))
    except (UserError, OSError):
        return ""
