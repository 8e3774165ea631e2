"""Fixtures, and the rule that in CI nothing may be skipped for want of a program."""

import contextlib
import gc
import importlib.util
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from support import ROOT
from support.install import HF_HOME, Install
from support.remembering import remembering
from support.slurm import Cluster, slurm_is_usable
from support.warm import warm_starts

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "LLMB_SKIP_PP": "1"}
os.environ.setdefault("HF_HOME", HF_HOME)
# Tests run side by side, so a thread that spins while it waits takes a core from another.
os.environ |= {"OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "0"}
os.environ |= {"OMPI_MCA_mpi_yield_when_idle": "1"}
# Compiling for the CPU takes a fraction of the time without vector instructions or optimisation.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
if shutil.which("g++"):
    os.environ.setdefault("CXX", str(ROOT / "tests/support/unoptimised/g++"))
# One cache for all jobs, though each has a TMPDIR of its own.
for _name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
    os.environ.setdefault(
        _name, f"{tempfile.gettempdir()}/llmb-tests-{os.getuid()}/{_name.lower()}"
    )
for _name in ("LLMB_INSTALL", "GPUS_PER_NODE", "SLURM_CONF"):
    os.environ.pop(_name, None)
# A script's `tests/run &` ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_NEEDS = {
    "train": (lambda: importlib.util.find_spec("torch"), "the train extra is not installed"),
    "slurm": (slurm_is_usable, "Slurm's daemons and MariaDB are not installed, or we are not root"),
    "mpi": (lambda: shutil.which("mpirun"), "Open MPI is not installed"),
}
collect_ignore = [] if _NEEDS["train"][0]() else ["gpu", "machines", "null_gpu", "training"]


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="Start no process by a fork.")
    parser.addoption(
        "--one-case",
        action="append",
        default=[],
        metavar="FILE",
        help="In the file of this name, run only the first case of each parametrised test.",
    )


def pytest_configure(config):
    # The workers inherit it.
    if not config.getoption("--cold") and not hasattr(config, "workerinput"):
        stack = contextlib.ExitStack()
        stack.enter_context(warm_starts())
        config.add_cleanup(stack.close)


def pytest_collection_modifyitems(config, items):
    _keep_one_case(config, items)
    _put_slow_files_first(items)


def _keep_one_case(config, items):
    names, first, others = config.getoption("--one-case"), {}, set()
    for item in items:
        is_chosen = item.path.name in names
        if is_chosen and first.setdefault((item.path, item.originalname), item) is not item:
            others.add(item)
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def _put_slow_files_first(items):
    """The quick ones then even out the workers' ends."""
    weights = Counter()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        weights[item.path] += 100 * ("long" in marks) + bool(marks & {"slow", *_NEEDS})
    items.sort(key=lambda item: -weights[item.path])


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search the libraries' million objects


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports frozen objects as leaks


def pytest_runtest_setup(item):
    for marker, (is_there, reason) in _NEEDS.items():
        if item.get_closest_marker(marker) and not is_there():
            pytest.skip(reason)
    for marker in item.iter_markers("program"):
        if not shutil.which(marker.args[0]):
            pytest.skip(f"{marker.args[0]} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and "LLMB_TEST_DATA" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"CI must not skip this test: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def pure_functions_remembered():
    with remembering():
        yield


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("LLMB_TEST_DATA"):
        pytest.skip("LLMB_TEST_DATA does not name the folder of third-party files")
    return Path(os.environ["LLMB_TEST_DATA"]).resolve()


@pytest.fixture
def install(tmp_path):
    """Gives a function that writes a config and returns the install around it."""
    made = []

    def make(folder="install", **settings):
        made.append(Install(tmp_path / folder, **settings))
        return made[-1]

    yield make
    for each in made:
        each.end_local_jobs()


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(nodes=4, accounting=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.drain()


@pytest.fixture(scope="session")
def uv():
    from uv import find_uv_bin

    return lambda *words, **options: subprocess.run(
        [find_uv_bin(), "--quiet", *map(str, words)], check=True, **options
    )


@pytest.fixture
def other_users():
    """For a test that runs this Python and this checkout under another uid."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as several users")
    for needed in (ROOT, Path(sys.executable).resolve(), Path(sys.prefix)):
        if not all(folder.stat().st_mode & stat.S_IXOTH for folder in (needed, *needed.parents)):
            pytest.skip(f"other users cannot reach {needed}")


@pytest.fixture
def short_tmp():
    """Sockets and containers need a short path that other users can enter."""
    with tempfile.TemporaryDirectory(prefix="llmb-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
