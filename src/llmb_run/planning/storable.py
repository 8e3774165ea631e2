"""Finding values that a job cannot be given or cannot store, before any job is submitted."""

import json
from collections.abc import Iterable, Iterator, Mapping

from llmb_run.contract.files import MAX_RECORD_BYTES, MAX_VALUES, MB
from llmb_run.contract.text import text_problem, variable_problem
from llmb_run.planning.job import Job, NativeJob

# A run's record may have 4 MB, and holds a parameter up to three times.
_MAX_JOB_BYTES = MB
# After a resume, a batch's record holds each job twice.
_MAX_BATCH_BYTES = MAX_RECORD_BYTES // 4
_MAX_BATCH_SEPARATORS = MAX_VALUES // 4


def value_problems(kind: str, values: Mapping[str, object]) -> Iterator[str]:
    """Yield a message for each invalid value. The value is not shown, as it may be a secret."""
    for name, given in values.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if problem := variable_problem(name, str(value)):
                yield f"{kind} {name[:100]!a} {problem}."


def job_problems(job: Job) -> Iterator[str]:
    """Yield the reasons why the job's variables, parameters or options cannot be stored."""
    variables = job.environment if isinstance(job, NativeJob) else job.env
    params = {**job.params, **job.overrides}
    yield from value_problems("The variable", variables)
    yield from value_problems("Parameter", params)
    yield from value_problems("The sbatch option", job.placement.as_options())
    if (size := len(_stored(variables, params, job.placement.as_options()))) > _MAX_JOB_BYTES:
        yield (
            f"The variables and parameters of {job.name} take {size:,} bytes in its record, and "
            f"the limit is {_MAX_JOB_BYTES:,}. Put the long values in files, and give their paths."
        )


def batch_problems(jobs: Iterable[Job]) -> Iterator[str]:
    """Yield a message if these distinct jobs together are too large for a batch's record."""
    size = separators = 0
    for job in jobs:
        text = _stored(job.env, job.overrides, job.placement.as_options())
        size += len(text)
        separators += sum(map(text.count, ",[{"))
        if size > _MAX_BATCH_BYTES or separators > _MAX_BATCH_SEPARATORS:
            yield (
                "The variables and parameters of all these jobs are too large for one batch's "
                "record. Submit fewer at a time, or put the long values in files."
            )
            return


def setting_problems(settings: Mapping[str, object]) -> Iterator[str]:
    """Yield a message for each text in these nested settings that cannot be stored."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from setting_problems(value)
        elif problem := text_problem(
            "".join(map(str, value)) if isinstance(value, list) else str(value)
        ):
            yield f"A job's record cannot be written, as its {name} {problem}."


def _stored(*parts: Mapping[str, object]) -> str:
    return json.dumps([dict(part) for part in parts], default=str)
