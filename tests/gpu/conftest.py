"""Leaves out what a CPU cannot rehearse, and says on which device the GPU tests ran."""


def pytest_ignore_collect(collection_path):
    if collection_path.name != "test_streams.py":
        return None
    import torch

    return None if torch.cuda.is_available() else True


def pytest_terminal_summary(terminalreporter):
    """A pass on the CPU must not be taken for one on a GPU."""
    if not any("tests/gpu" in report.nodeid for report in terminalreporter.getreports("passed")):
        return
    import torch

    if torch.cuda.is_available():
        terminalreporter.write_line(f"tests/gpu ran on {torch.cuda.get_device_name()}.")
    else:
        terminalreporter.write_line("torch sees NO GPU, so tests/gpu only rehearsed on the CPU.")
