"""Checking a fine-tune's local data and model before submission, with the job's own reader."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.dataset.conversation import Conversation, PlainText
from llmb_run.contract.dataset.files import GAMES, check_format, choose_files, is_parquet, text_rows
from llmb_run.contract.dataset.layouts import read_conversation
from llmb_run.contract.dataset.rows import BadRow, Row
from llmb_run.contract.dataset.tally import RowCounts
from llmb_run.contract.dataset.vocabulary import RESIZE, Excess, beyond_vocabulary, excess_tokens
from llmb_run.contract.errors import UserError
from llmb_run.contract.kinds.base import InputReport
from llmb_run.contract.records.spec import JobSpec

# Reading stops after this many rows if one of them is usable, and in any case after this time.
_SAMPLE_ROWS = 1000
_SAMPLE_SECONDS = 3
_SHOWN = 3


@dataclass(frozen=True)
class Inputs:
    """The settings that the check depends on. The result is cached by them."""

    # None if it is not on this machine: a hub id, a stand-in, or a path that only pods can see.
    model: Path | None
    dataset: Path | None
    reads_conversations: bool
    plain_prompts: bool
    # The number of rows that the job reads, if not all.
    row_limit: int | None

    @classmethod
    def of(cls, spec: JobSpec, reads_conversations: bool, is_bundled: bool) -> "Inputs":
        """Return a job's inputs, without a data set that only a user's own code can read."""
        params = spec.params
        limit = params["max_examples"]
        return cls(
            model=_local(params["model"]),
            dataset=_local(params["dataset"]) if reads_conversations or is_bundled else None,
            reads_conversations=reads_conversations,
            plain_prompts=params["prompt_completion"] == "plain",
            row_limit=limit + int(params.get("eval_examples", 0)) if limit else None,
        )


def check_inputs(inputs: Inputs) -> InputReport:
    """Check the model's tokenizer, choose the data files, and read their first rows."""
    refusals: list[str] = []
    warnings: list[str] = []
    excess = excess_tokens(inputs.model) if inputs.model else None
    if excess:
        # Published models often have added tokens that they never use, so those only get a warning.
        is_fatal = excess.ordinary or excess.eos_token in excess.added
        (refusals if is_fatal else warnings).append(f"{inputs.model}: {_describe(excess)}")
    choice = None
    if inputs.dataset:
        try:
            if inputs.dataset.is_dir():
                choice = choose_files(inputs.dataset, None if inputs.reads_conversations else GAMES)
            files = choice.paths if choice else [inputs.dataset]
            # Parquet and saved splits need pyarrow, and a pipe can be read only once.
            is_text = all(file.is_file() and not is_parquet(file) for file in files)
            if inputs.reads_conversations and is_text:
                warnings += _sample_warnings(files, inputs, excess)
            else:
                check_format(files[0])
        except UserError as error:
            refusals += error.problems
    return InputReport(refusals, warnings, choice)


def _local(value: str) -> Path | None:
    path = Path(value)
    return path if path.is_absolute() and path.exists() else None


def _describe(excess: Excess) -> str:
    start = f"its tokenizer has {excess.ordinary + len(excess.added):,} ids beyond the model's "
    start += f"vocabulary of {excess.size}"
    if excess.ordinary:
        return (
            f"{start}, so it seems to be another model's. Save the model's own tokenizer in that "
            "folder."
        )
    names = ", ".join(map(repr, list(excess.added)[:_SHOWN]))
    return f"{start}, such as {names}. A row that has one cannot be used. {RESIZE}."


def _sample_warnings(files: list[Path], inputs: Inputs, excess: Excess | None) -> list[str]:
    """Return warnings about the first rows. Raise UserError if none of them is usable."""
    tally = RowCounts()
    deadline = time.monotonic() + _SAMPLE_SECONDS
    is_whole = True
    for row in itertools.islice(_rows(files), inputs.row_limit):
        count = tally.used + tally.skipped
        if (tally.used and count >= _SAMPLE_ROWS) or time.monotonic() > deadline:
            is_whole = False
            break
        try:
            tally.use(row, _row_warnings(row, inputs, excess))
        except BadRow as fault:
            tally.skip(row, fault)
    if not tally.used and (is_whole or tally.skipped >= _SAMPLE_ROWS):
        among = "" if is_whole else " in the part that was read"
        raise UserError(f"The data set has no usable row{among}. {tally.why_none_is_usable()}")
    extent = "" if is_whole else ", in the part that was read"
    warnings = [f"{text}{extent}." for text in tally.warnings]
    warnings += [f"The job will skip {fault}." for fault in tally.faults[:_SHOWN]]
    if tally.skipped > _SHOWN:
        rows = f"{'its' if is_whole else 'the first'} {tally.used + tally.skipped:,} rows"
        warnings.append(f"{inputs.dataset}: the job will skip {tally.skipped:,} of {rows}.")
    return warnings


def _rows(files: list[Path]) -> Iterator[Row]:
    for file in files:
        check_format(file)
        yield from text_rows(file)


def _row_warnings(row: Row, inputs: Inputs, excess: Excess | None) -> tuple[str, ...]:
    fields = row.fields()
    if fields.get("input_ids") is not None:
        return ()
    content = read_conversation(fields, inputs.plain_prompts)
    if excess:
        text = _text_of(content)
        for token, number in excess.added.items():
            if token in text:
                raise BadRow(beyond_vocabulary(token, number, excess.size))
    return content.warnings


def _text_of(content: Conversation | PlainText) -> str:
    if isinstance(content, PlainText):
        return content.prompt + content.completion
    return "\n".join(turn.content for turn in content.turns)
