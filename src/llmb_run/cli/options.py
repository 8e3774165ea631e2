"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmb_run.cli.terminal.completion import complete_dtype, complete_size, complete_workload

Workload = Annotated[
    str | None,
    Option(
        "-w",
        "--workload",
        metavar="KEYS",
        help="Workloads, as KEY or KEY_SIZE, with commas.",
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
        help="Model size.",
        autocompletion=complete_size,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "-d",
        "--dtype",
        metavar="DTYPES",
        help="Dtypes, with commas.",
        autocompletion=complete_dtype,
    ),
]
Scale = Annotated[str | None, Option("--scale", metavar="N,...", help="Numbers of devices.")]
MaxScale = Annotated[
    int | None, Option("--max-scale", min=1, metavar="N", help="Every scale up to N.")
]
MinScale = Annotated[bool, Option("--min-scale", help="Only the smallest scale of each.")]
Repeats = Annotated[
    int, Option("-r", "--repeats", min=1, metavar="N", help="Run each job N times.")
]
Profile = Annotated[bool, Option("-p", "--profile", help="Trace some steps of each job.")]
Nice = Annotated[int | None, Option("--nice", metavar="N", help="Slurm: lower the priority by N.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the jobs and submit nothing.")]
Wait = Annotated[bool, Option("--wait", help="Follow the jobs and print their results.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Resume = Annotated[bool, Option("--resume", help="Send only what the last batch lacks, or failed.")]
Env = Annotated[
    list[str] | None, Option("--env", metavar="NAME=VALUE", help="Set a variable in the jobs.")
]
SweepEnv = Annotated[
    list[str] | None,
    Option("--sweep-env", metavar="NAME=a,b", help="Sweep a variable: a job for each value."),
]
Params = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set a parameter; NAME=[a,b] sweeps."),
]
Nodelist = Annotated[
    str | None, Option("--nodelist", metavar="NODES", help="Slurm: use these nodes.")
]
Exclude = Annotated[
    str | None, Option("--exclude", metavar="NODES", help="Slurm: avoid these nodes.")
]
Reservation = Annotated[
    str | None, Option("--reservation", metavar="NAME", help="Slurm: use this reservation.")
]
Segment = Annotated[
    int | None, Option("--segment", min=1, metavar="N", help="Slurm: nodes per segment.")
]
SlurmArgs = Annotated[
    list[str] | None,
    Option("--slurm-arg", metavar="NAME[=VALUE]", help="Slurm: any other option, without dashes."),
]
NewTag = Annotated[
    str | None, Option("--tag", metavar="TAG", help="Mark the runs, to select them by later.")
]
Tags = Annotated[str | None, Option("--tag", metavar="TAGS", help="Only runs with such a tag.")]
Batches = Annotated[str | None, Option("--batch", metavar="IDS", help="Only these batches' runs.")]
Since = Annotated[
    str | None,
    Option(
        "--since",
        metavar="TIME",
        help="Only jobs submitted from then on, as 2026-03-01T14:00, or as 24h for so long ago.",
    ),
]
Until = Annotated[
    str | None, Option("--until", metavar="TIME", help="Only jobs submitted up to then.")
]
Archive = Annotated[
    Path | None, Argument(metavar="[ARCHIVE]", help="A .tar.zst to read in place of this install.")
]
Threshold = Annotated[
    float, Option("--threshold", metavar="RATIO", help="The share of the baseline to reach.")
]
AllRuns = Annotated[
    bool,
    Option("--all-runs", help="Pool all runs since the baseline, not only the latest batch."),
]
MaxAge = Annotated[
    str | None,
    Option(
        "--max-age",
        metavar="DURATION",
        help="Fail what has not run since the baseline and within this time, such as 24h.",
    ),
]


@dataclass(frozen=True)
class SubmitMode:
    """The flags that say what `submit` and `exemplar` do with their planned jobs."""

    dry_run: bool = False
    show_script: bool = False
    test_only: bool = False
    wait: bool = False
    resume: bool = False
    as_json: bool = False
    dump_env: bool = False
    tag: str | None = None
    heading: str = "Jobs"
