"""Supervised fine-tuning. A workload defines how a row is encoded, and may add an evaluation."""

import itertools
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llmb_run.contract.dataset.vocabulary import beyond_vocabulary
from llmb_run.contract.errors import UserError
from llmb_run.contract.params.base import RANDOM, SYNTHETIC
from llmb_run.contract.params.finetune import FP8_MULTIPLE, FinetuneParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.sharing import open_like_folder
from llmb_run.train.checkpoint import gather_trained
from llmb_run.train.data.order import StepData, balanced_bins, samples_at
from llmb_run.train.finetune import batching
from llmb_run.train.finetune.encoding import from_columns
from llmb_run.train.finetune.examples import Example, Examples, write_examples
from llmb_run.train.finetune.random_model import write_random_model
from llmb_run.train.hub import explained, fetch_model
from llmb_run.train.loop import train
from llmb_run.train.models.pretrained import PretrainedModel
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.parallelize import parallelize
from llmb_run.train.rows import BadRow, Row, open_hub_dataset, read_rows
from llmb_run.train.session import Session
from llmb_run.train.workload import Task

Fields = dict[str, Any]


class Finetune(Task, ABC):
    """The base class of fine-tuning workloads. A subclass must define `encode`."""

    params: FinetuneParams
    tokenizer: Any

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.params = FinetuneParams.of(self.spec.params)
        self._global_batch = self.params.batch_size * self.params.grad_accum * self.world.size

    @abstractmethod
    def encode(self, fields: Fields) -> Example:
        """Turn a row's fields into an example. Raises BadRow for a row that cannot be used."""

    def synthetic_rows(self) -> Iterator[Fields]:
        """Generate endless rows for `dataset=synthetic`, determined only by `self.params.seed`."""
        raise UserError(f"{self.spec.workload} has no synthetic data. Set dataset to a path.")

    def rows(self) -> Iterable[Row]:
        """Read the rows of the data set. Override it for another file format."""
        return read_rows(self.params.dataset, self.params.dataset_config)

    def prepare_tokenizer(self) -> None:
        """Adjust `self.tokenizer` after loading, for example to give it a chat template."""

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        """Score the model on the held-out rows, in a workload that declares `eval_examples`."""
        raise UserError(f"{self.spec.workload} has no evaluation. Set eval_examples=0.")

    @classmethod
    def download(cls, spec: JobSpec) -> None:
        params = FinetuneParams.of(spec.params)
        if params.model != RANDOM:
            fetch_model(params.model)
        if params.dataset != SYNTHETIC and not Path(params.dataset).exists():
            open_hub_dataset(params.dataset, params.dataset_config)

    def run(self) -> int:
        return train(self)

    def build(self) -> ParallelModel:
        from transformers import AutoTokenizer
        from transformers.utils import logging

        params = self.params
        logging.disable_progress_bar()
        self._base = self.world.once_per_filesystem(self._fetch_model)
        with explained("tokenizer of", params.model):
            self.tokenizer = AutoTokenizer.from_pretrained(self._base, trust_remote_code=False)
        self.prepare_tokenizer()
        pretrained = PretrainedModel(
            self._base, params, self.session, packed=params.batching == "unpadded"
        )
        self._vocabulary = len(pretrained.lm.get_input_embeddings().weight)
        self._examples = Examples(self.world.once_per_filesystem(self._tokenise))
        self.data = self._examples.report
        self._report_data()
        if params.max_steps > 0:
            self.max_steps = params.max_steps
        else:
            self.max_steps = math.ceil(params.epochs * len(self._examples) / self._global_batch)
        self._cost = pretrained.cost
        count = sum(weight.numel() for weight in pretrained.model.parameters())
        self.parameter_count = {"total": count, "active": count}
        return parallelize(pretrained, params, self.spec.dtype, self.world)

    def step(self, number: int) -> StepData:
        params = self.params
        examples = self._examples
        size = self._global_batch
        chosen = samples_at(params.seed, len(examples), (number - 1) * size, size)
        lengths = examples.lengths[chosen]
        # One bin for each micro-batch of each rank.
        bin_count = params.grad_accum * self.world.size
        local_bins = range(self.world.rank, bin_count, self.world.size)
        groups = [
            [examples[index] for index in chosen[members]]
            for members in balanced_bins(lengths, bin_count, local_bins)
        ]
        tokens = int(lengths.sum())
        supervised = int(examples.supervised_counts[chosen].sum())
        if params.batching == "padded":
            batches = [batching.padded(group, params.seq_len) for group in groups]
            head_tokens = tokens
            padded_tokens = size * params.seq_len
        else:
            multiple = FP8_MULTIPLE if self.spec.dtype == "fp8" else 1
            batches = [batching.packed(group, multiple) for group in groups]
            head_tokens = supervised
            padded_tokens = tokens
        flops = self._cost.flops(tokens, head_tokens, int((lengths**2).sum()))
        return StepData(batches, size, tokens, supervised, padded_tokens, flops)

    def finish(self, parallel: ParallelModel) -> dict[str, float] | None:
        evaluation = None
        if self.params.save_model or self._held_out_count:
            trained = gather_trained(parallel)
            parallel.model.to_empty(device="meta")  # the evaluation needs its memory
            evaluation = self.world.on_rank0(lambda: self._save_and_evaluate(trained))
        self.world.barrier()
        if self.world.rank == 0:
            shutil.rmtree(self.session.run_dir / "examples")
        return evaluation

    @property
    def _held_out_count(self) -> int:
        return int(self.spec.params.get("eval_examples", 0))

    def _fetch_model(self) -> Path:
        if self.params.model != RANDOM:
            return fetch_model(self.params.model)
        assert self.spec.architecture
        folder = self.session.run_dir / "random_base"
        return write_random_model(folder, self.spec.architecture, self.params.seed)

    def _all_rows(self) -> Iterator[Row]:
        """Return the rows that the run uses, starting with the held-out ones."""
        params = self.params
        if params.dataset != SYNTHETIC:
            rows = self.rows()
            limit = params.max_examples
        else:
            numbered = enumerate(self.synthetic_rows(), 1)
            rows = (Row(f"synthetic row {number}", fields) for number, fields in numbered)
            limit = min(params.num_examples, params.max_examples or params.num_examples)
        if limit == 0:
            return iter(rows)
        return itertools.islice(rows, limit + self._held_out_count)

    def _tokenise(self) -> Path:
        # A restart reuses this folder, so it trains on the same data even if the file has changed.
        folder = self.session.run_dir / "examples"
        if self.world.rank == 0 and not any(self.session.run_dir.glob("checkpoints/step-*")):
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            rows = self._all_rows()
            self._take_held_out(rows)
            write_examples(folder, rows, self._encoded, self.params.seq_len)
        return folder

    def _encoded(self, row: Row) -> Example:
        fields = row.fields()
        if fields.get("input_ids") is not None:
            return from_columns(fields, min(len(self.tokenizer), self._vocabulary))
        return self._embeddable(self.encode(fields), self.params.seq_len)

    def _embeddable(self, example: Example, length: int | None = None) -> Example:
        """Return the example. Raise BadRow if its first `length` tokens exceed the vocabulary."""
        highest = max(example.tokens[:length], default=0)
        if highest >= self._vocabulary:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise BadRow(beyond_vocabulary(token, highest, self._vocabulary))
        return example

    def _take_held_out(self, rows: Iterator[Row]) -> list[Fields]:
        held_out = []
        for row in itertools.islice(rows, self._held_out_count):
            try:
                self._embeddable(self.encode(row.fields()))
                held_out.append(row.fields())
            except BadRow as fault:
                self.session.say(f"WARNING: Evaluation skips {row.where}: {fault}.")
        if self._held_out_count and not held_out:
            raise UserError("No held-out row can be evaluated. Set eval_examples=0.")
        return held_out

    def _report_data(self) -> None:
        session = self.session
        report = self._examples.report
        if self.params.model == RANDOM:
            session.stand_ins.append("random weights")
        if self.params.dataset == SYNTHETIC:
            session.stand_ins.append("synthetic data")
        for fault in report["faults"]:
            session.say(f"WARNING: Skipped {fault}.")
        for warning in report["warnings"]:
            session.say(f"WARNING: {warning}.")
        session.say(
            f"Data: {report['examples']} examples, {report['truncated']} of them truncated to "
            f"{self.params.seq_len} tokens; {report['skipped']} rows skipped."
        )

    def _save_and_evaluate(self, trained: dict[str, Any]) -> dict[str, float] | None:
        """Save and evaluate a fresh, plain copy of the model, whatever form it was trained in."""
        after = PretrainedModel(self._base, self.params, self.session, packed=False)
        after.load_trained(trained)
        if self.params.save_model:
            self._save(after, self.session.run_dir / "model")
        if not self._held_out_count:
            return None
        held_out = self._take_held_out(self._all_rows())
        scores = self.evaluate(after.for_generation(), held_out)
        del after
        before = PretrainedModel(
            self._base, self.params, self.session, packed=False
        ).for_generation()
        scores_before = self.evaluate(before, held_out)
        return scores | {f"{name}_before": score for name, score in scores_before.items()}

    def _save(self, pretrained: PretrainedModel, folder: Path) -> None:
        if self.params.adapter == "none":
            pretrained.saved_as.save_pretrained(folder)
        else:
            base = str(self._base) if self.params.model == RANDOM else self.params.model
            pretrained.saved_as.active_peft_config.base_model_name_or_path = base
            # Left on "auto", peft asks the hub whether the vocabulary has changed.
            pretrained.saved_as.save_pretrained(folder, save_embedding_layers=False)
        open_like_folder(folder, "*.safetensors")
        self.tokenizer.save_pretrained(folder)
        self.session.say(f"Saved to {folder}.")
