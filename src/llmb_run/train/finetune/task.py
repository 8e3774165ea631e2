"""Supervised fine-tuning. A workload says how a row becomes an example, and may evaluate."""

import itertools
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.params.base import RANDOM, SYNTHETIC
from llmb_run.contract.params.finetune import FP8_MULTIPLE, FinetuneParams
from llmb_run.contract.spec import JobSpec
from llmb_run.train.checkpoint import gather_trained
from llmb_run.train.data.order import balanced_share, samples_at
from llmb_run.train.data.step import Step
from llmb_run.train.finetune import batching
from llmb_run.train.finetune.encoding import from_columns
from llmb_run.train.finetune.examples import Example, Examples, write_examples
from llmb_run.train.finetune.random_model import write_random_model
from llmb_run.train.hub import explained, fetch_model
from llmb_run.train.loop import train
from llmb_run.train.models.pretrained import Pretrained
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.parallelize import parallelize
from llmb_run.train.rows import BadRow, Row, open_hub_dataset, read_rows
from llmb_run.train.session import Session
from llmb_run.train.task import Task

Fields = dict[str, Any]


class Finetune(Task, ABC):
    params: FinetuneParams
    tokenizer: Any

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.params = FinetuneParams.of(self.spec.params)
        self._global_batch = self.params.batch_size * self.params.grad_accum * self.world.size

    @abstractmethod
    def encode(self, fields: Fields) -> Example:
        """Raises BadRow for a row that cannot be used."""

    def synthetic_rows(self) -> Iterator[Fields]:
        """Endless, and a function of `self.params.seed`."""
        raise UserError(f"{self.spec.workload} has no synthetic data. Set dataset to a path.")

    def rows(self) -> Iterable[Row]:
        return read_rows(self.params.dataset, self.params.dataset_config)

    def prepare_tokenizer(self) -> None:
        """A chance to give a base model's tokenizer a chat template."""

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        """For workloads that declare the parameter `eval_examples`."""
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

        params, session = self.params, self.session
        logging.disable_progress_bar()
        self._base = self.world.once_per_filesystem(self._fetch_model)
        with explained("tokenizer of", params.model):
            self.tokenizer = AutoTokenizer.from_pretrained(self._base)
        self.prepare_tokenizer()
        self._examples = Examples(self.world.once_per_filesystem(self._tokenise))
        self.data = self._examples.report
        self._report_data()
        whole_run = math.ceil(params.epochs * len(self._examples) / self._global_batch)
        self.max_steps = params.max_steps if params.max_steps > 0 else whole_run
        pretrained = Pretrained(self._base, params, session, params.batching == "unpadded")
        self._cost = pretrained.cost
        return parallelize(pretrained, params, self.spec.dtype, self.world)

    def step(self, number: int) -> Step:
        params, examples, size = self.params, self._examples, self._global_batch
        chosen = samples_at(params.seed, len(examples), (number - 1) * size, size)
        lengths = examples.lengths[chosen]
        hands = range(self.world.rank, params.grad_accum * self.world.size, self.world.size)
        shares = balanced_share(lengths, params.grad_accum * self.world.size, hands)
        own = [[examples[index] for index in chosen[share]] for share in shares]
        tokens, supervised = int(lengths.sum()), int(examples.supervised_counts[chosen].sum())
        if params.batching == "padded":
            batches = [batching.padded(group, params.seq_len) for group in own]
            predicted, slots = tokens, size * params.seq_len
        else:
            multiple = FP8_MULTIPLE if self.spec.dtype == "fp8" else 1
            batches = [batching.joined(group, multiple) for group in own]
            predicted, slots = supervised, tokens
        flops = self._cost.flops(tokens, predicted, int((lengths**2).sum()))
        return Step(batches, size, tokens, supervised, slots, flops)

    def finish(self, parallel: ParallelModel) -> dict[str, float] | None:
        evaluation = None
        if self.params.save_model or self._held_out_count:
            trained = gather_trained(parallel)
            parallel.model.to_empty(device="meta")  # the evaluation needs its room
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
        """The held-out rows come first."""
        params = self.params
        if params.dataset != SYNTHETIC:
            rows, limit = self.rows(), params.max_examples
        else:
            numbered = enumerate(self.synthetic_rows(), 1)
            rows = (Row(f"synthetic row {number}", fields) for number, fields in numbered)
            limit = min(params.num_examples, params.max_examples or params.num_examples)
        return itertools.islice(rows, limit + self._held_out_count if limit else None)

    def _tokenise(self) -> Path:
        # A restart finds them here, and so trains on the same data even if its file has changed.
        folder = self.session.run_dir / "examples"
        if self.world.rank == 0 and not any(self.session.run_dir.glob("checkpoints/step-*")):
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            rows = self._all_rows()
            self._held_out(rows)
            write_examples(folder, rows, self._encoded, self.params.seq_len)
        return folder

    def _encoded(self, row: Row) -> Example:
        fields = row.fields()
        if "input_ids" in fields:
            return from_columns(fields, len(self.tokenizer))
        return self.encode(fields)

    def _held_out(self, rows: Iterator[Row]) -> list[Fields]:
        held_out = []
        for row in itertools.islice(rows, self._held_out_count):
            try:
                self.encode(row.fields())
                held_out.append(row.fields())
            except BadRow as fault:
                self.session.say(f"WARNING: Not evaluated on {row.where}: {fault}.")
        if self._held_out_count and not held_out:
            raise UserError("No held-out row can be evaluated. Set eval_examples=0.")
        return held_out

    def _report_data(self) -> None:
        session, report = self.session, self._examples.report
        if self.params.model == RANDOM:
            session.stand_ins.append("random weights")
        if self.params.dataset == SYNTHETIC:
            session.stand_ins.append("synthetic data")
        for fault in report["faults"]:
            session.say(f"WARNING: Skipped {fault}.")
        session.say(
            f"Data: {report['examples']} examples, {report['truncated']} of them cut to "
            f"{self.params.seq_len} tokens; {report['skipped']} rows skipped."
        )

    def _save_and_evaluate(self, trained: dict[str, Any]) -> dict[str, float] | None:
        """On a fresh, plain copy of the model, whatever form it was trained in."""
        after = Pretrained(self._base, self.params, self.session, joined=False)
        after.adopt(trained)
        if self.params.save_model:
            self._save(after, self.session.run_dir / "model")
        if not self._held_out_count:
            return None
        held_out = self._held_out(self._all_rows())
        scores = self.evaluate(after.for_generation(), held_out)
        del after
        before = Pretrained(self._base, self.params, self.session, joined=False).for_generation()
        return scores | {f"{name}_before": v for name, v in self.evaluate(before, held_out).items()}

    def _save(self, pretrained: Pretrained, folder: Path) -> None:
        if self.params.adapter == "none":
            pretrained.saved_as.save_pretrained(folder)
        else:
            base = str(self._base) if self.params.model == RANDOM else self.params.model
            pretrained.saved_as.active_peft_config.base_model_name_or_path = base
            # Left on "auto", peft asks the hub whether the vocabulary has changed.
            pretrained.saved_as.save_pretrained(folder, save_embedding_layers=False)
        self.tokenizer.save_pretrained(folder)
        self.session.say(f"Saved to {folder}.")
