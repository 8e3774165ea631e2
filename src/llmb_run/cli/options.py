"""Options that several commands share.

Typer has no groups of options. A command declares one as a parameter of type
`Annotated[T, parser]`, where the parameters of the function `parser` are the group's options.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from llmb_run.cli.terminal.completion import complete_dtype, complete_size, complete_workload
from llmb_run.config.placement import Placement
from llmb_run.planning.flags import DEDICATED_FLAGS, parse_placement

Workload = Annotated[
    str | None,
    Option(
        "-w",
        "--workload",
        metavar="KEYS",
        help="Select these workloads, each as KEY or KEY_SIZE, separated by commas.",
        autocompletion=complete_workload,
    ),
]
ModelSize = Annotated[
    str | None,
    Option(
        "-s",
        "--model-size",
        "--model_size",
        metavar="SIZE",
        help="Select a model size, such as 8b.",
        autocompletion=complete_size,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "-d",
        "--dtype",
        metavar="DTYPES",
        help="Select data types, such as bf16,fp8.",
        autocompletion=complete_dtype,
    ),
]
Scale = Annotated[
    str | None, Option("--scale", metavar="N,...", help="Select device counts, such as 8,16.")
]
MaxScale = Annotated[
    int | None,
    Option("--max-scale", min=1, metavar="N", help="Select every scale up to N devices."),
]
MinScale = Annotated[
    bool, Option("--min-scale", help="Select each configuration's smallest scale.")
]
ExactScales = Annotated[
    bool, Option("--exact-scales", help="Use only the scales that the workload lists.")
]
Force = Annotated[bool, Option("--force", help="Allow an unlisted dtype or scale, or a risky job.")]
MbridgeArgs = Annotated[
    list[str] | None,
    Option("--mbridge-arg", metavar="ARG", help="Pass an extra argument to Megatron-Bridge."),
]
Repeats = Annotated[
    int, Option("-r", "--repeats", min=1, metavar="N", help="Run each job N times.")
]
Profile = Annotated[bool, Option("-p", "--profile", help="Profile a few steps of each job.")]
Nice = Annotated[int | None, Option("--nice", metavar="N", help="Slurm: lower the priority by N.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the jobs without submitting them.")]
Wait = Annotated[bool, Option("--wait", help="Wait for the jobs and print their results.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
Resume = Annotated[
    bool, Option("--resume", help="Submit only the last batch's missing or failed jobs.")
]
Env = Annotated[
    list[str] | None,
    Option("--env", metavar="NAME=VALUE", help="Set an environment variable in the jobs."),
]
SweepEnv = Annotated[
    list[str] | None,
    Option("--sweep-env", metavar="NAME=a,b", help="Try each value of an environment variable."),
]
Params = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set a parameter. NAME=[a,b] tries each value."),
]
StageParams = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set a parameter in every stage that has it."),
]
Reservation = Annotated[
    str | None, Option("--reservation", metavar="NAME", help="Slurm: use this reservation.")
]
NewTag = Annotated[
    str | None, Option("--tag", metavar="TAG", help="Tag the runs, for filtering later.")
]
Archive = Annotated[
    Path | None, Argument(metavar="ARCHIVE", help="Read this .tar.zst instead of the install.")
]
Threshold = Annotated[
    float, Option("--threshold", metavar="RATIO", help="Pass at this fraction of the baseline.")
]
AllRuns = Annotated[
    bool,
    Option("--all-runs", help="Use all runs since the baseline, not only the latest batch."),
]
MaxAge = Annotated[
    str | None,
    Option(
        "--max-age",
        metavar="DURATION",
        help="Fail a configuration unless it has run since the baseline and within this time, "
        "such as 24h.",
    ),
]
Output = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="Write to FILE instead of stdout.")
]
Junit = Annotated[
    Path | None, Option("--junit", metavar="FILE", help="Also write JUnit XML, for CI.")
]
FORMAT = Option(
    "--format",
    case_sensitive=False,
    help="Use this format. Default: from --output's extension, or table.",
)


def _parse_placement(
    nodelist: Annotated[
        str | None, Option("--nodelist", metavar="NODES", help="Slurm: use these nodes.")
    ] = None,
    exclude: Annotated[
        str | None, Option("--exclude", metavar="NODES", help="Slurm: avoid these nodes.")
    ] = None,
    reservation: Reservation = None,
    segment: Annotated[
        int | None,
        Option("--segment", min=1, metavar="N", help="Slurm: allocate nodes in segments of N."),
    ] = None,
    nice: Nice = None,
    slurm_args: Annotated[
        list[str] | None,
        Option(
            "--slurm-arg",
            metavar="NAME[=VALUE]",
            help="Pass any other option to sbatch, without its dashes.",
        ),
    ] = None,
) -> Placement:
    values = (nodelist, exclude, reservation, segment, nice)
    return parse_placement(dict(zip(DEDICATED_FLAGS, values, strict=True)), slurm_args or [])


PlacementOptions = Annotated[Placement, _parse_placement]


@dataclass(frozen=True)
class SubmitMode:
    """The flags that decide what `submit` and `exemplar` do with their planned jobs."""

    dry_run: bool = False
    show_script: bool = False
    test_only: bool = False
    wait: bool = False
    resume: bool = False
    as_json: bool = False
    dump_env: bool = False
    tag: str | None = None
    heading: str = "Jobs"


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a command that takes each group's options, and passes on the parsed value."""
    parsers = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parser = getattr(parameter.annotation, "__metadata__", [None])[0]
        if inspect.isfunction(parser):
            options = inspect.signature(parser).parameters
            parsers[parameter.name] = parser, options
            parameters += options.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**values: Any) -> None:
        for group, (parser, options) in parsers.items():
            values[group] = parser(**{name: values.pop(name) for name in options if name in values})
        command(**values)

    keyword_only = [item.replace(kind=item.KEYWORD_ONLY) for item in parameters]
    expanded.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    return expanded
