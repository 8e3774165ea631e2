def pytest_terminal_summary(terminalreporter):
    import torch

    if torch.cuda.is_available():
        terminalreporter.write_line(f"tests/gpu ran on {torch.cuda.get_device_name()}.")
    else:
        terminalreporter.write_line("torch sees NO GPU, so tests/gpu can only rehearse on the CPU.")
