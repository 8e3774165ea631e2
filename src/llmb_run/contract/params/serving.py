"""The parameters of the serving benchmark."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.hardware import CPU
from llmb_run.contract.params.base import RANDOM, SYNTHETIC, ParamGroup, Problem, param
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import scrubbed

VLLM = "vllm"
SGLANG = "sglang"
LLAMA_CPP = "llama.cpp"
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_LEVEL_FACTOR = 4
# The first three keep the server private. The others would put a secret on its command line.
_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--hf-token", "-hft")


@dataclass(frozen=True)
class ServingParams(ParamGroup):
    """The servers, the load that they get, and the limits that they must meet."""

    model: str = param("Qwen/Qwen3-8B", "a hub id, a folder or a GGUF file", path=True)
    engine: str = param(VLLM, "the server", choices=(VLLM, SGLANG, LLAMA_CPP))
    engine_args: str = param("none", "more flags for the server, as on a command line")
    tp: int = param(1, "devices for each server", minimum=1)
    input_tokens: int = param(128, "tokens in each prompt", minimum=1)
    output_tokens: int = param(128, "tokens in each reply", minimum=2)
    concurrency: int = param(256, "the most requests at once on each server", minimum=1)
    levels: int = param(
        5, "concurrency levels to run, each a quarter of the next", minimum=1, maximum=16
    )
    warmup_waves: int = param(1, "untimed requests at each level, for each user", minimum=1)
    waves: int = param(8, "timed requests at each level, for each user", minimum=2)
    max_ttft_ms: int = param(
        0, "limit on the p99 time to first token; 0 is none", minimum=0, changes_work=False
    )
    max_tpot_ms: int = param(
        0, "limit on the p99 time per output token; 0 is none", minimum=0, changes_work=False
    )
    slow_tolerance: float = param(
        0.0,
        "how far below its peers a server counts as slow; 0 derives it from their spread",
        minimum=0,
        maximum=0.99,
        changes_work=False,
    )
    start_timeout_s: int = param(
        1200, "seconds to wait for a node, a server or AIPerf", minimum=1, changes_work=False
    )
    hang_timeout_s: int = param(
        3300, "seconds after which the job times out on a node", minimum=1, changes_work=False
    )

    @property
    def concurrencies(self) -> list[int]:
        """The concurrency of each level, the lowest first."""
        return sorted({max(self.concurrency // _LEVEL_FACTOR**n, 1) for n in range(self.levels)})

    @property
    def engine_words(self) -> list[str]:
        return [] if self.engine_args == "none" else shlex.split(self.engine_args)

    @property
    def is_gguf(self) -> bool:
        return self.model.startswith("/") and self.model.endswith(".gguf")

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        hardware = spec.hardware
        if spec.profile:
            yield Problem("A server has no steps to profile. Remove -p.")
        if not hardware.is_gpu and spec.gpu_type != CPU:
            yield Problem(f"none of the engines runs on {spec.gpu_type}.")
        elif not hardware.is_gpu and self.engine != LLAMA_CPP:
            yield Problem(f"engine={self.engine} needs GPUs. Use engine={LLAMA_CPP}.")
        if spec.scale % self.tp:
            yield Problem(f"tp={self.tp} does not divide the {spec.scale} device(s).")
        if spec.dtype not in DTYPE_NAMES:
            yield Problem(
                f"the dtype must be one of {', '.join(DTYPE_NAMES)}. To quantize, give a "
                "quantized model, or the engine's own flag in engine_args."
            )
        if self.model in (RANDOM, SYNTHETIC):
            yield Problem("a server needs real files. Set `model` to a hub id or a folder.")
        if self.is_gguf and self.engine != LLAMA_CPP:
            yield Problem(f"a GGUF file needs engine={LLAMA_CPP}.")
        yield from self._flag_problems()

    def warnings(self, spec: JobSpec) -> Iterator[str]:
        if self.is_gguf:
            yield f"the GGUF file sets the precision, though the run is listed as {spec.dtype}."

    def modules(self, spec: JobSpec) -> list[str]:
        for_hub = [] if self.model.startswith("/") else ["huggingface_hub"]
        if self.engine == LLAMA_CPP:
            return for_hub if self.is_gguf else [*for_hub, "numpy"]
        return [*for_hub, self.engine]

    def _flag_problems(self) -> Iterator[Problem]:
        try:
            flags = {word.partition("=")[0].replace("_", "-") for word in self.engine_words}
        except ValueError as error:
            yield Problem(f"engine_args is not a valid command line: {error}.")
            return
        if reserved := sorted(flags.intersection(_RESERVED_FLAGS)):
            yield Problem(
                f"engine_args cannot have {reserved[0]}: each server listens on a free loopback "
                "port, and needs no key or token. Remove it."
            )
        elif scrubbed(self.engine_args) != self.engine_args:
            yield Problem("engine_args has a secret, which other users could see. Remove it.")
