"""A train.py's command line: the launcher's spec, or the same parameters as flags."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import ANY_GPU, CPU, Hardware
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.text import as_list
from llmb_run.hub import config_text
from llmb_run.train.device import local_gpu_type, local_hardware
from llmb_run.train.world import launched_size
from llmb_run.yamlfile import read_metadata

# Maps another trainer's flag to the parameter that it sets, or to the values that it implies.
Aliases = Mapping[str, str | Mapping[str, Any]]


@dataclass(frozen=True)
class Arguments:
    """The parsed command line of a train.py."""

    spec: JobSpec
    run_dir: Path
    # The libraries that the job will import.
    libraries: Sequence[str]
    download_only: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")


def parse_arguments(folder: Path, aliases: Aliases, words: Sequence[str]) -> Arguments:
    """Resolve the command line `words` of the workload in `folder` into a job."""
    metadata = read_metadata(folder / "metadata.yaml")
    schema = ParamSchema(metadata)
    flags = vars(_parser(schema, aliases).parse_args(words))
    if path := flags.pop("spec", None):
        run_dir = flags.pop("output_dir", path.parent).absolute()
        if flags:
            raise UserError(f"--spec already has all the settings. Remove --{next(iter(flags))}.")
        spec = JobSpec.load(path)
        return Arguments(spec, run_dir, schema.modules(spec))
    for implied in flags.pop("implied", ()):
        flags = {**implied, **flags}
    gpu_type = flags.pop("gpu_type", None) or local_gpu_type()
    hardware = local_hardware(gpu_type)
    size, dtype = _size_and_dtype(metadata, gpu_type, hardware, flags.pop("model_size", None))
    dtype = flags.pop("dtype", None) or flags.get("amp_precision_mode") or dtype
    run_dir = flags.pop("output_dir", Path("llmb-output")).absolute()
    download_only = flags.pop("download_only", False)
    profile = flags.pop("profile", False)
    force = flags.pop("force", False)
    given = schema.from_environment(os.environ) | schema.parse(flags)
    if "LOCAL_WORLD_SIZE" in os.environ:
        hardware = replace(hardware, per_node=int(os.environ["LOCAL_WORLD_SIZE"]))
    resolved = schema.resolve(size, dtype, launched_size(), gpu_type, given, hardware, config_text)
    spec = replace(resolved.spec, profile=profile)
    problems = [
        problem.message for problem in schema.problems(spec) if not (problem.forceable and force)
    ]
    if problems and not download_only:
        raise UserError(*problems)
    if os.environ.get("RANK", "0") == "0" and not download_only:
        for warning in schema.warnings(spec, given):
            print(f"WARNING: {spec.workload}_{size}: {warning}", file=sys.stderr)
    return Arguments(spec, run_dir, schema.modules(spec), download_only)


def _parser(schema: ParamSchema, aliases: Aliases) -> argparse.ArgumentParser:
    parser = _Parser(description=schema.key, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    add = parser.add_argument
    add("--spec", type=Path, help="a spec.json that llmb-run wrote, in place of all other flags")
    add("--model_size", "--model-size", help=", ".join(schema.sizes))
    add("--dtype", type=str.lower, help="fp32, bf16, fp16 or fp8")
    add("--gpu_type", "--gpu-type", type=str.lower, help="default: this machine's GPU")
    add("--output_dir", "--output-dir", type=Path, help="default: llmb-output")
    add("--download_only", action="store_true", help="download the model and data, then exit")
    add("--profile", action="store_true", help="trace the last steps")
    add("--force", action="store_true", help="allow settings that are known to be unstable")
    for name, param in schema.params.items():
        others = [alias for alias, meaning in aliases.items() if meaning == name]
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *others])
        optional: dict[str, Any] = {"nargs": "?", "const": "true"} if param.type is bool else {}
        add(*spellings, dest=name, metavar="V", help=param.help.replace("%", "%%"), **optional)
    for alias, meaning in aliases.items():
        if not isinstance(meaning, str):
            expansion = " ".join(f"--{name} {value}" for name, value in meaning.items())
            add(alias, dest="implied", action="append_const", const=meaning, help=expansion)
    return parser


def _size_and_dtype(
    metadata: Mapping[str, Any], gpu_type: str, hardware: Hardware, asked: str | None
) -> tuple[str, str]:
    """Return the requested size, or this device's first, and its first supported dtype."""
    gpus = {name.lower(): gpu or {} for name, gpu in metadata["run"]["gpu_configs"].items()}
    # This device's entry, then the one for any GPU, then the other devices', and the CPU's last.
    order = sorted(gpus, key=lambda name: (name != gpu_type, name != ANY_GPU, name == CPU))
    entries = [entry for name in order for entry in gpus[name].get("model_configs") or []]
    for entry in entries:
        if asked is None or entry["model_size"].lower() == asked.lower():
            return entry["model_size"], _default_dtype(entry, hardware)
    sizes = list(dict.fromkeys(entry["model_size"] for entry in entries))
    raise UserError(
        f"There is no size {asked}.{suggest(str(asked), sizes)} Use {', '.join(sizes)}."
    )


def _default_dtype(entry: Mapping[str, Any], hardware: Hardware) -> str:
    dtypes: list[str] = [dtype.lower() for dtype in as_list(entry["dtypes"])]
    if entry.get("fallback_dtype"):
        dtypes.append(entry["fallback_dtype"].lower())
    return next((dtype for dtype in dtypes if dtype in hardware.dtypes), dtypes[0])
