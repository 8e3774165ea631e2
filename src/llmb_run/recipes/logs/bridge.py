"""What a Megatron-Bridge job ran with: its container's release, its precision and its layout.

The job's log and its sbatch script say what really ran, so the result keeps what they say. Where
they are silent, the job's name and its recipe's image say what was asked for.
"""

import re
from collections.abc import Iterable

from llmb_run.planning.flags import MBRIDGE_VARIABLE
from llmb_run.recipes.logs.figures import plain_lines
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run

FRAMEWORK = "megatron_bridge"
RELEASE = "release"
PRECISION = "precision"
GLOBAL_BATCH = "global_batch_size"
SEQ_LEN = "seq_len"
FSDP = "fsdp"
DEGREES = ("tp", "pp", "cp", "vp", "ep")
LAYOUT = (*DEGREES, "micro_batch_size", GLOBAL_BATCH)

# By name. A setting that is not known is left out, or empty.
BridgeSettings = dict[str, str]

# The key in a result's `data`.
_DATA_KEY = "bridge_settings"
_SUMMARY_START = "Configuration Summary (Non-Default Values vs Megatron Core)"
_SUMMARY_LAST_PART = "Other Configuration Values:"
_SUMMARY_RULE = "=" * 70
_IN_SUMMARY = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "virtual_pipeline_model_parallel_size": "vp",
    "expert_model_parallel_size": "ep",
    "micro_batch_size": "micro_batch_size",
    "global_batch_size": GLOBAL_BATCH,
    "sequence_length": SEQ_LEN,
    "seq_length": SEQ_LEN,
}
_SUMMARY_LINE = re.compile(r"  (\w{1,60}): '?(\w{1,20})'?(?:(  \(Mcore default)|\s*$)")
_JOB_NAME = re.compile(
    r"_(?P<precision>bf16|nvfp4|fp8_[a-z]{2})_gpus\d+_tp(?P<tp>\d+)_pp(?P<pp>\d+)_cp(?P<cp>\d+)"
    r"_vp(?P<vp>\d+|None)_ep(?P<ep>\d+|None)(?:_etp(?:\d+|None))?"
    r"_mbs(?P<micro_batch_size>\d+)_gbs(?P<global_batch_size>\d+)$"
)
# A recipe's `fp8` is any of these. NVIDIA's tables call only the first of them FP8.
_FP8_RECIPES = {"tensorwise": "FP8", "mxfp8": "MXFP8"}
_FP8_SUFFIXES = {"cs": "tensorwise", "mx": "mxfp8", "sc": "blockwise", "ds": "delayed"}
_IMAGE_FLAG = re.compile(r"--container-image[ =]+['\"]?([^\s'\"]+)")
# As a registry names it, or as the installer names its file.
_NEMO_IMAGE = re.compile(r"nvidia[/+]nemo[:+](\d\d\.\d\d(?:\.\d\d)?)(?:\.sqsh)?$")
_IMAGE_VARIABLE = "RUN_CONF_IMAGE"
# The job's name does not show what these change.
_ARGUMENT_VARIABLES = (MBRIDGE_VARIABLE, "CONFIG_OVERRIDES")


class BridgeSummary:
    """Reads the summary of its settings that Megatron-Bridge prints before it trains."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._is_open = False
        self._is_in_last_part = False

    def read(self, line: str) -> None:
        if _SUMMARY_START in line:
            self._values = {}
            self._is_open, self._is_in_last_part = True, False
        elif not self._is_open:
            return
        elif _SUMMARY_LAST_PART in line:
            self._is_in_last_part = True
        elif self._is_in_last_part and _SUMMARY_RULE in line:
            self._is_open = False
        elif found := _SUMMARY_LINE.search(line):
            name, value, is_of_core = found.groups()
            # The data set's part repeats some of the model's names, with its own values.
            if is_of_core or _IN_SUMMARY.get(name) not in DEGREES:
                self._values[name] = value

    def as_data(self, run: Run) -> dict[str, BridgeSettings] | None:
        """Return the `data` of the run's result. None if its files show no setting."""
        settings = self._settings()
        # NeMo-Run writes the script beside the job's folder.
        script = run.output_dir.parent / f"{run.output_dir.name}_sbatch.sh"
        if script.is_file():
            images = [name for line in plain_lines(script) for name in _IMAGE_FLAG.findall(line)]
            settings[RELEASE] = _release_of(images)
        return {_DATA_KEY: settings} if settings else None

    def _settings(self) -> BridgeSettings:
        values = self._values
        if self._is_open or "global_batch_size" not in values:
            return {}
        # The summary leaves out whatever has Megatron Core's default.
        settings = dict.fromkeys(DEGREES, "1")
        for logged, name in _IN_SUMMARY.items():
            if values.get(logged, "").isdecimal():
                settings[name] = values[logged]
        settings[FSDP] = "1" if values.get("use_megatron_fsdp") == "True" else "0"
        if "fp4" in values:
            settings[PRECISION] = "NVFP4"
        elif "fp8" in values:
            settings[PRECISION] = _fp8_name(values.get("fp8_recipe", "delayed"))
        else:
            settings[PRECISION] = "BF16" if values.get("bf16") == "True" else ""
        return settings


def is_bridge_run(run: Run) -> bool:
    """Whether the run is of an outside recipe that trains with Megatron-Bridge."""
    return not run.native and (run.record.framework or "").lower().replace("-", "_") == FRAMEWORK


def bridge_settings(run: Run) -> BridgeSettings:
    """Return what is known of a run's settings. It needs only the run's record and result."""
    if not is_bridge_run(run):
        return {}
    settings = _asked_for(run.record)
    data = run.result.data if run.result else None
    if isinstance(data, dict) and isinstance(logged := data.get(_DATA_KEY), dict):
        settings |= {name: str(value) for name, value in logged.items()}
    return {name: value for name, value in settings.items() if value}


def _asked_for(record: Record) -> BridgeSettings:
    given = {name.upper(): str(value) for name, value in (record.env | record.overrides).items()}
    images = record.settings.get("container_info", {}).get("images") or []
    settings = {
        RELEASE: _release_of([given[_IMAGE_VARIABLE]] if given.get(_IMAGE_VARIABLE) else images)
    }
    name = _JOB_NAME.search((record.output_dir or "").rstrip("/"))
    if name and not any(map(given.get, _ARGUMENT_VARIABLES)):
        settings |= {part: name[part].replace("None", "1") for part in LAYOUT}
        kind, _, suffix = name[PRECISION].partition("_")
        settings[PRECISION] = (
            _fp8_name(_FP8_SUFFIXES.get(suffix, suffix)) if suffix else kind.upper()
        )
    return settings


def _fp8_name(recipe: str) -> str:
    return _FP8_RECIPES.get(recipe, f"FP8 with {recipe} scaling")


def _release_of(images: Iterable[str]) -> str:
    """Return the release of NVIDIA's NeMo container, or nothing if these are not all that one."""
    found = map(_NEMO_IMAGE.search, images)
    releases = {match[1].removesuffix(".00") if match else "" for match in found}
    return releases.pop() if len(releases) == 1 else ""
