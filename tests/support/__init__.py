"""What the tests share.

Tests run side by side, so give the jobs of one that is not `alone` the setting `ANY_RANK_SPEED`.
Give any new way to send or end a job a rule in `exactly_once.py`. Some tests skip unless a variable
names what they need, which `.ci/run` sets up:

    LLMB_TEST_DATA           a folder with `data` and `compat`, the third-party files
    LLMB_TEST_XLA_PYTHON     a Python that has torch-xla
    LLMB_TEST_OLDEST_PYTHON  a Python with the oldest supported libraries
    LLMB_TEST_SLURM_ROOT     the Slurm 24.11 that `.ci/unpack-slurm` unpacks
"""

import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = ROOT / "workloads"


def eventually(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def folder_in_memory():
    """/dev/shm, or None if it is missing or, as in many containers, small or closed to programs."""
    if not os.access("/dev/shm", os.W_OK):
        return None
    found = os.statvfs("/dev/shm")
    is_usable = found.f_bavail * found.f_frsize > 2**30 and not found.f_flag & os.ST_NOEXEC
    return "/dev/shm" if is_usable else None


def in_browser(page, scratch):
    """The page's document, as Chromium has built it."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
        f"--user-data-dir={scratch / 'browser'}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
