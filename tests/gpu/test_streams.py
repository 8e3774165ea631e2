"""The step's breakdown on CUDA's streams. A CPU has none, so only a GPU collects this file."""

import time

import pytest
import torch

from llmb_run.train.monitoring.timeline import Timeline, watch_waits

pytestmark = [pytest.mark.train, pytest.mark.slow]


def test_a_wait_for_another_stream_and_an_idle_gpu_are_timed(needs_values):
    device = torch.device("cuda", 0)
    side, line = torch.cuda.Stream(), Timeline(device)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with watch_waits(line, torch.nn.Identity(), device):
        line.start()
        time.sleep(0.05)
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)  # cycles, so about half a second
        began = time.perf_counter()
        torch.cuda.current_stream().wait_stream(side)
        line.stop()
    torch.cuda.synchronize()
    waited_s = time.perf_counter() - began
    needs_values()
    assert line.seconds()["communication"] == pytest.approx(waited_s, rel=0.1)
    assert line.seconds()["host"] >= 0.045
