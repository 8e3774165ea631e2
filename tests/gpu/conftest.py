"""Skips the tests that cannot run on a CPU, and reports which device the GPU tests ran on."""

import pytest

from support.null_gpu import is_null


@pytest.fixture
def needs_values():
    """Return a function to call before a test compares the device's results or timings."""
    import torch

    def skip_on_the_null_device():
        if torch.cuda.is_available() and is_null(torch.cuda.get_device_name()):
            pytest.skip("it ran up to its comparison, and the null device computes nothing")

    return skip_on_the_null_device


@pytest.fixture(autouse=True)
def comparing_tensors_needs_values(needs_values, monkeypatch):
    import torch

    compare = torch.testing.assert_close
    monkeypatch.setattr(
        torch.testing, "assert_close", lambda *args, **kw: needs_values() or compare(*args, **kw)
    )


def pytest_ignore_collect(collection_path):
    if collection_path.name != "test_streams.py":
        return None
    import torch

    return None if torch.cuda.is_available() else True


def pytest_terminal_summary(terminalreporter):
    """A pass on the CPU must not be mistaken for a pass on a GPU."""
    if not any("tests/gpu" in report.nodeid for report in terminalreporter.getreports("passed")):
        return
    import torch

    if torch.cuda.is_available():
        terminalreporter.write_line(f"tests/gpu ran on {torch.cuda.get_device_name()}.")
    else:
        terminalreporter.write_line("torch sees NO GPU, so tests/gpu only rehearsed on the CPU.")
