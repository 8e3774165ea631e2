"""Large inputs: the events of a run of any length, and archives with any content."""

import tarfile

import zstandard


def pack(path, fill):
    """A .tar.zst whose members `fill` adds."""
    with zstandard.open(path, "wb") as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
        fill(tar)
    return path


def long_events(steps):
    yield {
        "event": "start",
        "schema_version": 1,
        "ranks": [{"rank": 0, "host": "node0", "device": "cuda:0"}],
        "first_step": 1,
        "max_steps": steps,
        "planned_world_size": 1,
    }
    counts = {"samples": 8, "tokens": 8000, "supervised_tokens": 7000, "padded_tokens": 8192}
    for step in range(1, steps + 1):
        seconds = 1 + step * 7919 % 10007 / 1e6
        figures = {"loss": 2 + 1 / step, "step_time_s": seconds, "flops": 4e14, "lr": 3e-4}
        yield {"event": "step", "step": step, "timed": step > 2, **figures, **counts}
    yield {"event": "end", "status": "completed"}
