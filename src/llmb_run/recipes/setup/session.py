"""One run of the installer in an install: its lock, its processes and jobs, and its clean-up.

All clean-up is done by `clean_up`. The installer runs it when it exits. If the installer is killed,
a guard process runs it. If that is killed too, the next installer does.
"""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.sharing import shared_access, writing_in
from llmb_run.recipes.setup import supervisor
from llmb_run.recipes.setup.jobs import Jobs
from llmb_run.recipes.setup.journal import Journal
from llmb_run.recipes.setup.tree import settle_manifest
from llmb_run.recipes.setup_record import setup_folder, work_folder

# Waits until the installer and its supervisors close the pipe. A line of input means a clean exit.
_GUARD = 'read -r _ || exec "$@"'
TICK_S = 0.2


class Stopped(KeyboardInterrupt):
    """The installer received SIGINT, SIGTERM or SIGHUP."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


class SetupSession:
    """A context in which an installer may change recipes. It locks the install at `begin`."""

    def __init__(self, install: Path, warn: Warn) -> None:
        self.install = install
        self.journal = Journal(install)
        self._warn = warn
        self._exits = ExitStack()
        # The descriptors that supervisors keep open, so that no clean-up starts while one is alive.
        self._held_files: list[int] = []
        self._is_stopping = False

    def __enter__(self) -> "SetupSession":
        if work_folder(self.install).exists():
            self.begin()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_stopping = True
        self._exits.close()

    def begin(self) -> None:
        """Lock out other installers, and clean up after one that was killed."""
        if self._held_files:
            return
        folder = work_folder(self.install)
        with ExitStack() as exits:
            exits.enter_context(writing_in(self.install))
            folder.parent.mkdir(parents=True, exist_ok=True)
            exits.enter_context(_only_installer(self.install))
            busy = exits.enter_context(_after_earlier_guard(self.install))
            for note in clean_up(self.install, is_stale=True):
                self._warn(note)
            exits.enter_context(self._stopping_on_signals())
            guard = exits.enter_context(self._guarded(busy))
            folder.mkdir()
            self._held_files = [busy, guard]
            self._exits = exits.pop_all()

    def run(
        self,
        command: Sequence[str | Path],
        cwd: Path | None,
        env: Mapping[str, str],
        name: str,
        on_tick: Callable[[], None] | None = None,
    ) -> None:
        """Run a program with its output on our stderr. Raise UserError if it fails.

        `on_tick` is called regularly while it runs. With it, background processes are waited for
        too. Without it, a daemon such as ssh's shared connection may keep running.
        """
        mode = "wait" if on_tick else "leave"
        with subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, mode, *command],
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=self._held_files,
        ) as process:
            assert process.stdin and process.stdout
            try:
                while on_tick and process.poll() is None:
                    on_tick()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(TICK_S)
                failure = os.fsdecode(process.stdout.read())
            finally:
                process.stdin.close()
                process.wait()
        if process.returncode:
            raise UserError(f"{name} {failure or 'was killed with its supervisor.'}")

    @contextmanager
    def jobs(self, key: str, clusters: str) -> Iterator[Jobs]:
        """Yield a new set of jobs. They are cancelled on an error, or by `clean_up` on a signal."""
        name = f"llmb-setup-{key}-{uuid.uuid4().hex[:8]}"
        jobs = Jobs.create(_jobs_folder(self.install), name, clusters)
        try:
            yield jobs
        except Exception:
            jobs.cancel()
            raise
        jobs.forget()

    def cancel_named(self, name: str, clusters: str) -> None:
        """Cancel a job by its name."""
        jobs = Jobs.create(_jobs_folder(self.install), name, clusters)
        jobs.expect_one()
        jobs.cancel()

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Turn the first signal into an exception. Ignore later ones, to let the clean-up end."""

        def stop(number: int, frame: object) -> None:
            if not self._is_stopping:
                self._is_stopping = True
                raise Stopped(number)

        with ExitStack() as exits:
            for number in supervisor.STOP_SIGNALS:
                is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
                if threading.current_thread() is threading.main_thread() and not is_ignored:
                    exits.callback(signal.signal, number, signal.signal(number, stop))
            yield

    @contextmanager
    def _guarded(self, busy: int) -> Iterator[int]:
        """Clean up after the block. A guard process does it if this process is killed first."""
        with subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", sys.executable, "-m", __name__, self.install],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[busy],
            start_new_session=True,
        ) as guard:
            assert guard.stdin
            try:
                yield guard.stdin.fileno()
            finally:
                try:
                    notes = clean_up(self.install)
                finally:
                    with suppress(BrokenPipeError):
                        os.write(guard.stdin.fileno(), b"\n")
                for note in notes:
                    self._warn(note)


def clean_up(install: Path, is_stale: bool = False) -> list[str]:
    """Cancel a set-up's jobs, and undo its unfinished updates. Return any warnings."""
    try:
        for jobs in Jobs.left_in(_jobs_folder(install)):
            jobs.cancel(is_stale)
    finally:
        notes = Journal(install).close()
        settle_manifest(install)
        shutil.rmtree(work_folder(install), ignore_errors=True)
    return notes


def _jobs_folder(install: Path) -> Path:
    return setup_folder(install) / "jobs"


def _only_installer(install: Path) -> AbstractContextManager[object]:
    mode = 0o664 if shared_access(install) else 0o644
    try:
        return FileLock(setup_folder(install) / "lock", mode=mode).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another llmb-install is running in {install}. Try again when it has finished."
        ) from None


@contextmanager
def _after_earlier_guard(install: Path) -> Iterator[int]:
    """Take a lock that our guard and supervisors inherit, so it is held even after we die."""
    with (setup_folder(install) / "busy").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno != errno.ENOSYS:  # Lustre without its flock option
                raise
        yield file.fileno()


if __name__ == "__main__":
    with writing_in(Path(sys.argv[1])):
        clean_up(Path(sys.argv[1]))
