"""The secrets that a run's files may hold, and removing them from its logs once it has ended."""

import contextlib
import glob
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.records import upgrade
from llmb_run.contract.secrets.masking import is_ordinary, scrubbed
from llmb_run.runs.run import Run
from llmb_run.runs.secrets.fingerprints import read_fingerprints, secrets_in
from llmb_run.runs.secrets.scrubbing import Scrubber

# The job's script leaves this if its node has no Python that could mask its output.
UNMASKED_FILE = ".unmasked"
# Any other native job has masked its log, and a large one is not worth reading again.
_LARGE_BYTES = 16 * 1024 * 1024
_LOG_SUFFIXES = (".out", ".err", ".log")
# These hold the recipe's code and weights.
_NO_LOGS_IN = {"code", "checkpoints", "model"}


def scrubber_of(run: Run, names: Collection[str] = (), values: Collection[str] = ()) -> Scrubber:
    """Return a scrubber for these names and values, and for the secrets in the run's own files."""
    scrubber = Scrubber(names, {*values, *upgrade.unmasked_secrets(run.dir, names)})
    # A user outside the install's group may not read them.
    with contextlib.suppress(UserError, OSError):
        return replace(scrubber, fingerprints=read_fingerprints(run.dir))
    return scrubber


def without_secrets(message: str, run: Run) -> str:
    """Mask a scheduler's message about the run. Plain words stay, since they identify the error."""
    found = secrets_in(message, scrubber_of(run).fingerprints)
    return scrubbed(message, [value for value in found if not is_ordinary(value)])


def scrub_logs(run: Run, scrubber: Scrubber, warn: Callable[[str], None]) -> bool:
    """Overwrite the secrets in an ended job's logs. False if one of them still has some."""
    return overwrite_logs(_log_files(run), scrubber, warn)


def overwrite_logs(logs: Iterable[Path], scrubber: Scrubber, warn: Callable[[str], None]) -> bool:
    """Overwrite the secrets in these files. False if one of them still has some."""
    is_clean = True
    for path in logs:
        try:
            scrubber.overwrite(path)
        except FileNotFoundError:
            continue
        except OSError as error:
            warn(f"Cannot mask the secrets in {path}: {error.strerror}.")
            is_clean = False
    return is_clean


def _log_files(run: Run) -> list[Path]:
    roots = {run.dir, run.output_dir}
    if run.dir != run.output_dir and run.dir.is_relative_to(run.output_dir):
        # A plain sbatch recipe writes to its workload's folder, which has other jobs' files too.
        pattern = f"*_{glob.escape(str(run.record.job_id))}"
        roots = {run.dir, *run.output_dir.glob(pattern), *run.dir.parents[1].glob(pattern)}
    paths = set(run.logs())
    for root in roots:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = set(subfolders) - _NO_LOGS_IN
            paths.update(Path(folder, name) for name in names if name.endswith(_LOG_SUFFIXES))
    files = {path for path in paths if path.is_file() and not path.is_symlink()}
    if run.native and not (run.dir / UNMASKED_FILE).exists():
        files -= {path for path in files & set(run.logs()) if path.stat().st_size > _LARGE_BYTES}
    return sorted(files)
