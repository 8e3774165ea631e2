"""Reading the runs in an archive."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import zstandard

from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.events import EVENTS_FILE
from llmb_run.contract.result import RESULT_FILE
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import STATE_FILE
from llmb_run.runs.store import Records, Store, with_results

_RECORDS = (RECORD_FILE, STATE_FILE, RESULT_FILE, EVENTS_FILE)


@contextmanager
def archived_records(archive: Path, warn: Warn) -> Iterator[Records]:
    """The runs in an archive. Their directories last as long as the context."""
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(archive.expanduser(), Path(scratch))
        yield with_results(Store(Path(scratch)).load(warn), warn)


def _unpack(path: Path, scratch: Path) -> None:
    """Unpack an archive's records, and nothing else, into `scratch`."""
    try:
        with zstandard.open(path, "rb") as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            last = None
            for last in tar:
                parts = PurePosixPath(last.name).parts
                if last.isfile() and _is_record(parts):
                    copy = scratch.joinpath("workloads", *parts[1:])
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    source = tar.extractfile(last)
                    assert source
                    with copy.open("wb") as file:
                        shutil.copyfileobj(source, file)
            # tarfile takes the end of the data for the end of the archive.
            if last and tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is cut short")
    except (zstandard.ZstdError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole .tar.zst ({error}). Copy it again.") from None
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _is_record(parts: Sequence[str]) -> bool:
    """Whether this is ROOT/WORKLOAD/experiments/NAME/NUMBER/FILE, for a file that we read."""
    return len(parts) == 6 and ".." not in parts and parts[-1] in _RECORDS
