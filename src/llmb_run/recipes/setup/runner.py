"""Running and recording the remaining steps of one recipe's set-up, with secrets masked."""

import fcntl
import os
import subprocess
import sys
import termios
import tty
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from llmb_run.config.cluster.layers import known_secrets
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets import log_filter
from llmb_run.contract.secrets.masking import scrubbed, secret_values
from llmb_run.recipes.declarations import setup_fingerprint
from llmb_run.recipes.setup.journal import rejects_folder, remove
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep
from llmb_run.recipes.setup.steps.hub import hub_steps
from llmb_run.recipes.setup.steps.images import image_steps
from llmb_run.recipes.setup.steps.repositories import repository_steps
from llmb_run.recipes.setup.steps.tasks import task_steps
from llmb_run.recipes.setup.steps.tools import tool_steps
from llmb_run.recipes.setup.steps.venvs import (
    active_venv,
    configure_venv,
    uv_steps,
    venv_steps,
)
from llmb_run.recipes.setup_record import SetupRecord, load_record, record_path
from llmb_run.runs import records
from llmb_run.runs.secrets.run_secrets import overwrite_logs
from llmb_run.runs.secrets.scrubbing import Scrubber

_STDERR = 2
# How long to wait for the filter. A daemon such as ssh's shared connection keeps its input open.
_DRAIN_S = 2


@dataclass(frozen=True)
class SetupOptions:
    """The user's options for the set-up of outside recipes."""

    # Import images in a job even if enroot is installed here, for login nodes with little memory.
    import_in_job: bool = False
    skip_tools: bool = False


class Runner:
    """Sets up one recipe. It can be interrupted at any point and run again.

    Until the last step is done, the stored record describes the state that a failure would leave:
    the previous working set-up, plus the new steps that replaced nothing.
    """

    def __init__(self, context: RecipeContext, options: SetupOptions, has_worked: bool) -> None:
        self._context = context
        self._journal = context.session.journal
        self._has_worked = has_worked
        self._path = record_path(context.install, context.recipe.key)
        self._record = load_record(context.install, context.recipe.key) or SetupRecord({}, None)
        # An unfinished record would make `submit` refuse a recipe that was set up by other means.
        self._keeps_record = self._path.exists() or not has_worked
        # The steps that are done if this set-up succeeds.
        self._done = dict(self._record.done)
        self._replacements_before = self._journal.replacements
        self._is_backed_up = False
        # Quick steps come first, so that a missing token is not found only after an hour.
        self._steps = [
            *uv_steps(context),
            *repository_steps(context),
            *venv_steps(context),
            *hub_steps(context),
            *([] if options.skip_tools else tool_steps(context)),
            *image_steps(context, options.import_in_job),
            *task_steps(context),
        ]
        _check_distinct(self._steps, context)

    def run(self) -> None:
        """Make the recipe ready to submit, or raise UserError."""
        context = self._context
        recipe = context.recipe
        script = recipe.folder / recipe.script
        context.workload_dir.mkdir(parents=True, exist_ok=True)
        if self._record.job:
            context.session.cancel_named(self._record.job.name, context.clusters)
            self._record.job = None
        if self._record.finished and not script.is_file():
            self._forget_tasks(self._steps)  # one of them may create the script
        for number, step in enumerate(self._steps, 1):
            heading = f"[{number}/{len(self._steps)}] {step.name}"
            if self._is_done(step):
                context.on_progress(f"{heading}: already done")
                self._done[step.name] = self._record.done[step.name] = step.fingerprint
            else:
                context.on_progress(heading)
                self._do(step, self._steps[number:])
        if not script.is_file():
            self._forget_tasks(self._steps)
            self._save()
            raise UserError(f"{script} is missing, and no task created it. Correct the recipe.")
        self._commit()

    def _is_done(self, step: SetupStep) -> bool:
        unrecorded = step.fingerprint if step.kind in (Kind.FILE, Kind.TOOL) else None
        return self._done.get(step.name, unrecorded) == step.fingerprint and step.is_present()

    def _do(self, step: SetupStep, later: Sequence[SetupStep]) -> None:
        if step.kind is not Kind.TOOL:
            self._journal.mark_changing(self._context.recipe.key)
            self._forget_tasks([step, *later])
        self._save()
        if step.kind is Kind.TASK and self._has_worked:
            self._back_up()
        replacements = self._journal.replacements
        try:
            with masking(self._context):
                step.work()
            if not step.is_present():
                raise UserError("The step succeeded, but produced no usable result.")
        except UserError as error:
            message = f"{step.name}: {error} {step.advice}".strip().replace("\n ", "\n")
            secrets = known_secrets(self._context.cluster)
            raise UserError(scrubbed(message, secrets)) from None
        self._done[step.name] = step.fingerprint
        if step.kind is Kind.TASK:
            survives = not self._has_worked and replacements == self._replacements_before
        else:
            survives = replacements == self._journal.replacements
        if survives:
            self._record.done[step.name] = step.fingerprint
            self._save()

    def _back_up(self) -> None:
        """Back up what the tasks may overwrite, before the first of them runs."""
        if self._is_backed_up:
            return
        self._is_backed_up = True
        context = self._context
        key = context.recipe.key
        remove(rejects_folder(context.install, key))
        for folder in (context.recipe.folder, context.workload_dir, context.install / "datasets"):
            self._journal.back_up(key, folder)
        if context.declared.setup.needs_venv and not context.new_venvs:
            self._journal.back_up(key, active_venv(context), is_venv=True)

    def _commit(self) -> None:
        context = self._context
        key = context.recipe.key
        configure_venv(context)
        if self._path.exists():
            self._journal.preserve(key, self._path)
        else:
            self._journal.add(key, self._path)
        finished = setup_fingerprint(context.recipe, context.cluster.config.gpu_type)
        records.save(self._path, SetupRecord(self._done, finished), durable=True)
        self._journal.remove_on_success(key, rejects_folder(context.install, key))
        self._journal.commit(key)

    def _forget_tasks(self, steps: Sequence[SetupStep]) -> None:
        for step in steps:
            if step.kind is Kind.TASK:
                self._done.pop(step.name, None)
                self._record.done.pop(step.name, None)

    def _save(self) -> None:
        if self._keeps_record:
            records.save(self._path, self._record, durable=True)


def _check_distinct(steps: Sequence[SetupStep], context: RecipeContext) -> None:
    """Reject two different entries that would overwrite each other."""
    seen: dict[str, str] = {}
    for step in steps:
        if seen.setdefault(step.name, step.fingerprint) != step.fingerprint:
            raise UserError(
                f"{context.recipe.path}: two different entries define the {step.name}. Remove "
                "one, or give them different names."
            )


@contextmanager
def masking(context: RecipeContext) -> Iterator[None]:
    """Mask the standard error of this process and its children, and then the new Slurm logs."""
    env, names, log_folder = context.env, context.cluster.config.secrets, context.workload_dir
    earlier = set(log_folder.glob("slurm-*.out"))
    try:
        with _filtered_stderr(env, names):
            yield
    finally:
        logs = set(log_folder.glob("slurm-*.out")) - earlier
        overwrite_logs(logs, Scrubber(names, secret_values(env, names)), context.warn)


@contextmanager
def _filtered_stderr(env: Mapping[str, str], names: Collection[str]) -> Iterator[None]:
    source, sink = _terminal() if os.isatty(_STDERR) else os.pipe()
    original = os.dup(_STDERR)
    process = subprocess.Popen(
        [sys.executable, "-m", log_filter.__name__, *names],
        env=env,
        stdin=source,
        stdout=original,
        start_new_session=True,
    )
    os.close(source)
    sys.stderr.flush()
    os.dup2(sink, _STDERR)
    os.close(sink)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, _STDERR)
        os.close(original)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DRAIN_S)


def _terminal() -> tuple[int, int]:
    """Return both ends of a pseudo-terminal of the user's size, so that progress bars work."""
    source, sink = os.openpty()
    tty.setraw(sink)
    fcntl.ioctl(sink, termios.TIOCSWINSZ, fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8)))
    return source, sink
