"""One run of NVIDIA's AIPerf against one server, at one concurrency."""

import importlib.util
import json
import math
import os
import platform
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from llmb_run.checks.serving.engines import (
    LOOPBACK,
    child_environment,
    request_options,
    thread_count,
)
from llmb_run.checks.serving.figures import BadLoad, CpuUse, LoadFigures, read_figures
from llmb_run.checks.serving.process import GuardedProcess, ProgramFailed
from llmb_run.checks.serving.server import ModelServer
from llmb_run.contract import serving_tools as tools
from llmb_run.contract.errors import UserError
from llmb_run.contract.params.serving import ServingParams
from llmb_run.contract.records.spec import JobSpec

# One of AIPerf's workers reads the streams of this many users. They all get a token at each step.
_USERS_PER_WORKER = 64
_SENDING = b"Phase warmup (warmup) started"
# The titles of its processes that send requests and time the replies.
_TIMING = (b"aiperf worker_", b"aiperf timing_manager")
# AIPerf insists on a tokenizer, though the prompts are token ids and the server counts the tokens.
_NO_TOKENIZER = {
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {"x": 0}, "unk_token": "x"},
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
}
_VARIABLES = {
    "AIPERF_DATASET_MMAP_CACHE_ENABLED": "false",
    "AIPERF_TOKENIZER_SKIP_PRELOAD": "true",
}
# The user's settings for AIPerf could send results elsewhere, or requests through a proxy. In
# offline mode it cannot read a local tokenizer, for which it never contacts the hub anyway.
_UNSET = ("AIPERF_", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def aiperf_command() -> list[str]:
    """Return the command for the installer's copy, or for this Python's, or the PATH's."""
    python = "{}.{}".format(*sys.version_info)
    if home := os.environ.get(tools.AIPERF_HOME):
        packages = tools.aiperf_packages(Path(home), python, platform.machine())
        if packages.is_dir():
            return ["env", f"PYTHONPATH={packages}", sys.executable, "-S", "-m", "aiperf"]
        if (own := tools.aiperf_venv(Path(home)) / "bin/python").exists():
            return [str(own), "-I", "-m", "aiperf"]
    if importlib.util.find_spec("aiperf"):
        return [sys.executable, "-m", "aiperf"]
    if program := shutil.which("aiperf"):
        return [program]
    raise UserError(
        f"AIPerf is not installed for Python {python} on {platform.machine()}. Run `llmb-install "
        f"express --workloads inference_serving`, or put aiperf {tools.AIPERF_RELEASE} on the PATH."
    )


def write_prompts(path: Path, params: ServingParams, count: int, vocabulary: int) -> None:
    """Write random prompts as token ids, so that their length is exact.

    They follow from the folder's name, so each server gets the same, and each level others.
    """
    draw = random.Random(path.parent.name)
    # Special tokens are at either end of a vocabulary.
    ids = range(vocabulary // 20, vocabulary * 9 // 10)
    with path.open("w") as file:
        for _ in range(count):
            fields = request_options(params) | {"prompt": draw.choices(ids, k=params.input_tokens)}
            print(json.dumps({"text": "x", "extra": fields}), file=file)


class LoadRun:
    """AIPerf, keeping `users` requests in flight. Its files go in a folder with this name."""

    def __init__(self, spec: JobSpec, server: ModelServer, users: int, name: str) -> None:
        self._params = params = ServingParams.of(spec.params)
        self._server = server
        self._users = users
        self._folder = folder = server.folder / name
        self._shared_cores = 0 if spec.hardware.is_gpu else thread_count(spec)
        self._use: dict[int, CpuUse] = {}
        shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
        (folder / "tokenizer").mkdir(parents=True)
        for file, content in _NO_TOKENIZER.items():
            (folder / "tokenizer" / file).write_text(json.dumps(content))
        warmups, timed = users * params.warmup_waves, users * params.waves
        write_prompts(folder / "prompts.jsonl", params, warmups + timed, server.vocabulary)
        workers = math.ceil(users / _USERS_PER_WORKER)
        options = {
            "model": server.name,
            "url": f"http://{LOOPBACK}:{server.port}",
            "endpoint-type": "completions",
            "concurrency": users,
            # Without a rate AIPerf spins on a core, which a server on CPUs needs. With one, it
            # looks this often for a user whose reply has ended.
            "request-rate": 100 + 8 * users,
            "arrival-pattern": "constant",
            # A server may close an idle connection just as it is reused, which fails the request.
            "connection-reuse-strategy": "never",
            "warmup-request-count": warmups,
            "request-count": timed,
            "input-file": folder / "prompts.jsonl",
            "custom-dataset-type": "single_turn",
            "dataset-sampling-strategy": "sequential",
            "tokenizer": folder / "tokenizer",
            "workers-max": workers,
            "record-processors": math.ceil(workers / 2),
            "ui-type": "none",
            "artifact-dir": folder,
        }
        command = [*aiperf_command(), "profile", "--streaming", "--use-server-token-count"]
        command += ["--no-gpu-telemetry", "--no-server-metrics"]
        command += [word for flag, value in options.items() for word in (f"--{flag}", str(value))]
        env = {k: v for k, v in child_environment(spec).items() if not k.startswith(_UNSET)}
        self.process = GuardedProcess(
            command, env | _VARIABLES, folder / "aiperf.log", server.group.cores
        )

    def is_sending(self) -> bool:
        """Whether it has started, and sent its first requests."""
        if not self._use and _SENDING in self.process.log.read_bytes():
            self._use = {pid: CpuUse(_is_timing(pid)) for pid in self.process.pids()}
            if not any(use.times_requests for use in self._use.values()):
                raise self.failure("has no workers that we can watch")
        if not self._use and self.process.status is not None:
            raise self.failure(f"did not start ({self.process.ending})")
        return bool(self._use)

    def is_done(self) -> bool:
        """Whether it has ended. Call this often, since it also samples how busy AIPerf is."""
        for pid, use in self._use.items():
            with suppress(OSError):
                use.samples.append((time.time(), _cpu_seconds(pid)))
        return self.process.status is not None

    def figures(self) -> LoadFigures:
        """Return what it measured. Raise if that is not the server's speed at the work it got."""
        self.process.close()
        # These are large, and follow from the parameters.
        for name in ("prompts.jsonl", "inputs.json"):
            (self._folder / name).unlink(missing_ok=True)
        use = list(self._use.values())
        try:
            figures = read_figures(self._folder, self._params, self._users, use, self._shared_cores)
        except BadLoad as fault:
            where = f"{self._server.group.label} at concurrency {self._users}"
            raise ProgramFailed(f"The load on {where} is invalid: {fault}") from None
        except (OSError, ValueError, KeyError) as error:
            raise self.failure(f"gave no result ({self.process.ending}; {error!r})") from None
        if self.process.status:
            raise self.failure(f"failed ({self.process.ending})")
        return figures

    def failure(self, what: str) -> ProgramFailed:
        return self.process.failure(f"AIPerf on {self._server.group.label} {what}")


def _is_timing(pid: int) -> bool:
    with suppress(OSError):
        title = Path(f"/proc/{pid}/cmdline").read_bytes()
        return title.startswith(_TIMING) and b"worker_manager" not in title
    return False


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
