import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def null_device():
    script = "import library; print(library.why_unavailable() or '', end='')"
    command = [sys.executable, "-c", script]
    if reason := subprocess.check_output(command, cwd=Path(__file__).parent, text=True):
        pytest.skip(reason)
