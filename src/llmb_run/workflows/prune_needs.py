"""Finding out who may still read a run's files or a code snapshot."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.reading import read_stored_bytes
from llmb_run.contract.spec import SPEC_FILE
from llmb_run.launch.registry import scheduler_of
from llmb_run.results.submissions import time_of_batch
from llmb_run.runs import ledger
from llmb_run.runs.artifacts import has_checkpoint, pruning_note
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.sending import is_being_sent
from llmb_run.runs.snapshot import snapshots_named_in
from llmb_run.runs.state import NOT_SUBMITTED, PURGED
from llmb_run.runs.store import Damage, Store, with_results
from llmb_run.workflows.tally import doubt_about
from llmb_run.workflows.tracking import by_scheduler, refresh

# A submission or a resume that has begun is taken to be under way for this long.
UNDER_WAY_S = 3600
# A path in quotes may have spaces. Elsewhere, it may be one of a list.
_PATHS = (r'"(/[^"\n]+)"', r"'(/[^'\n]+)'", r"(?m)[ =](/.+)$", r"""(/[^\s"':,;=]+)""")
# A container or a variable can give a run directory another beginning, but not another end.
_END_OF_RUN_PATH = re.compile(r"""[^/\s"']+_gpus\d+/\d+(?:/[\w.-]+)?""")


@dataclass(frozen=True)
class _Reader:
    """Whatever names a path."""

    who: str
    run_dir: Path | None = None


def why_unsettled(run: Run) -> str | None:
    """Why a job may be running, now or soon. None if it has ended for good."""
    status = run.status
    if doubt := doubt_about(run):
        return doubt.removesuffix(" Try again later.").rstrip(".")
    job = f"job {run.record.job_id}"
    if not status.ended:
        return f"{job} is {status.state}"
    if status.requeueable:
        return f"{job} can still be requeued"
    if status.state == PURGED:
        return f"{job} was never seen to end"
    return None


def is_resumable(run: Run) -> bool:
    return run.native and run.failed and not pruning_note(run).exists()


class Needs:
    """The install's runs as they are now, and the paths that jobs and the config name."""

    def __init__(self, cluster: Cluster, cutoff: float, warn: Warn) -> None:
        """A run that was submitted after `cutoff` keeps its snapshot in use."""
        self._cluster = cluster
        self._warn = warn
        self._readers: dict[str, list[_Reader]] = {}
        self._snapshots: dict[str, str] = {}
        self.recent_snapshots: set[str] = set()
        # A job that may be live, and of which we cannot tell what it reads, or what code it runs.
        self._unknown_reader: str | None = None
        self._unknown_code: str | None = None

        store = Store(cluster.config.llmb_install)
        records = with_results(store.load(warn), warn)
        damaged = [*records.damaged, *refresh(records.runs, cluster, warn)]
        unusable = {damage.run for damage in damaged}
        self.runs = [run for run in records.runs if run not in unusable]
        for run in self.runs:
            self._add_run(run, cutoff)
        for damage in damaged:
            self._add_damage(damage)
        self._add_deleted(ledger.deleted_runs(store.install))
        self._add(_Reader(cluster.path.name), _text_of(cluster.path))
        for folder in Batch.folders(store):
            if 0 <= time.time() - time_of_batch(folder.name) < UNDER_WAY_S:
                self._add_plan(folder)

    def why_needed(self, run: Run, paths: Sequence[Path], is_input: bool) -> str | None:
        """Who else names one of these paths of a run, or its whole directory.

        `is_input` says that they are of a kind which jobs read.
        """
        keys = [os.path.realpath(path) for path in (run.dir, run.output_dir, *paths)]
        end = "/".join(run.dir.parts[-2:])
        keys += [end, *(f"{end}/{path.name}" for path in paths)]
        keys += [f"{os.path.realpath(path)}/" for path in paths]
        for key in keys:
            for reader in self._readers.get(key, []):
                if reader.run_dir != run.dir:
                    return f"{reader.who} names it"
        if is_input and self._unknown_reader:
            return f"{self._unknown_reader} may need it"
        return None

    def why_code_needed(self, snapshot: Path) -> str | None:
        if who := self._snapshots.get(snapshot.name):
            return f"{who} needs it"
        return f"{self._unknown_code} may need it" if self._unknown_code else None

    def _add_run(self, run: Run, cutoff: float) -> None:
        is_recent = run.record.submitted_at > cutoff
        if run.status.state == NOT_SUBMITTED and not is_being_sent(run, UNDER_WAY_S):
            return
        job = f"job {run.record.job_id}" if run.record.job_id else f"a job of {run.label}"
        if run.status.state == NOT_SUBMITTED or why_unsettled(run):
            who = f"{job} ({run.status.state})"
            script = self._script_of(run)
            self._add_code(who, script)
            self._add(_Reader(who, run.dir), f"{_text_of_record(run)}\n{script}")
            if run.native and not script:
                self._unknown_code = who
        elif is_resumable(run):
            who = f"{job} (resumable)"
            script = self._script_of(run)
            self._add_code(who, script)
            if is_recent or has_checkpoint(run):
                self._add(_Reader(who, run.dir), f"{_text_of_record(run)}\n{script}")
        elif is_recent:
            self.recent_snapshots |= snapshots_named_in(self._script_of(run))

    def _add_damage(self, damage: Damage) -> None:
        """Its job may be live. The job's own files may still tell what it needs."""
        who = f"the unreadable {damage.path}"
        scripts = "\n".join(map(_text_of, _scripts_in(damage.path)))
        inputs = _text_of_record(damage.run) if damage.run else _text_of(damage.path / SPEC_FILE)
        self._add_code(who, scripts)
        self._add(_Reader(who, damage.path), f"{inputs}\n{scripts}")
        if not inputs:
            self._unknown_reader = who
        if not snapshots_named_in(scripts) and (damage.run is None or damage.run.native):
            self._unknown_code = who

    def _add_deleted(self, copies: Sequence[Run]) -> None:
        """A job goes on when its directory is deleted."""
        for scheduler, group in by_scheduler(copies, self._cluster, self._warn):
            for copy, status in zip(group, scheduler.poll(group), strict=True):
                if not status.ended:
                    who = f"job {status.job_id} ({status.state}, its directory deleted)"
                    self._add(_Reader(who), _text_of_record(copy))
                    self._unknown_code = who

    def _add_plan(self, folder: Path) -> None:
        """The jobs of a batch that are yet to be sent have no record."""
        with contextlib.suppress(UserError, OSError):  # no launcher can send from a damaged plan
            batch = Batch(folder)
            for identity, job in batch.jobs.items():
                sent = [path for path in batch.run_dirs(identity) if path.exists()]
                if len(sent) < job["count"]:
                    text = json.dumps(job, ensure_ascii=False)
                    self._add(_Reader(f"batch {batch.id} (not all sent)"), text)

    def _add_code(self, who: str, script: str) -> None:
        self._snapshots |= dict.fromkeys(snapshots_named_in(script), who)

    def _add(self, reader: _Reader, text: str) -> None:
        keys = set(_END_OF_RUN_PATH.findall(text))
        for path in _real_paths(text, reader.run_dir):
            # With a slash, a key stands for something inside that folder.
            keys |= {str(path), *(f"{parent}/" for parent in path.parents)}
        for key in keys:
            self._readers.setdefault(key, []).append(reader)

    def _script_of(self, run: Run) -> str:
        if not run.native:
            return ""
        return _text_of(run.dir / scheduler_of(run, self._cluster, self._warn).script_name)


def _real_paths(text: str, working_dir: Path | None) -> Iterator[Path]:
    """The paths that a text may name, with their links resolved."""
    text = text.replace("\0", "")
    named = {found for pattern in _PATHS for found in re.findall(pattern, text)}
    if working_dir:
        named |= {f"{working_dir}/{path}" for path in re.findall(r"""\.\./[^\s"':,;]+""", text)}
    for name in named:
        with contextlib.suppress(OSError, ValueError):
            path = Path(os.path.realpath(name))
            yield path
            # A model's folder may be made of links to another's weights.
            if (path / "config.json").exists():
                yield from (Path(os.path.realpath(entry)) for entry in path.iterdir())


def _scripts_in(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.suffix in (".sh", ".sbatch")]
    except OSError:
        return []


def _text_of_record(run: Run) -> str:
    record = run.record
    return json.dumps([record.params, record.env, record.output_dir], ensure_ascii=False)


def _text_of(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return os.fsdecode(read_stored_bytes(path))
    except (UserError, OSError):
        return ""
