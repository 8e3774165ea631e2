"""Pretraining. A workload gives an architecture in its metadata, and a plan here."""

from typing import ClassVar

import numpy as np
import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import read_layout
from llmb_run.contract.params.base import SYNTHETIC
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.shape import Shape
from llmb_run.train.checkpoint import save_sharded
from llmb_run.train.data.corpus import Corpus, MegatronCorpus, SyntheticCorpus, split_spans
from llmb_run.train.data.order import samples_at
from llmb_run.train.data.step import MicroBatch, Step, on_device
from llmb_run.train.device import end_graph
from llmb_run.train.loop import train
from llmb_run.train.models.random_init import RandomInitModel
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.parallelize import parallelize
from llmb_run.train.parallel.plan import Plan
from llmb_run.train.session import Session
from llmb_run.train.task import Task

_PARTS = ("training", "validation", "test")


class Pretrain(Task):
    plan: ClassVar[Plan]
    params: PretrainParams

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        assert self.spec.architecture
        self.params = PretrainParams.of(self.spec.params)
        self.max_steps = self.params.max_steps
        self._cost = Shape.of(self.spec.architecture).cost()
        self._vocabulary: int = self.spec.architecture["vocab_size"]

    def run(self) -> int:
        return train(self)

    def build(self) -> ParallelModel:
        self._corpora = self._open_corpora()
        self._batches(
            "training", 1
        )  # a corpus of another tokenizer fails before the model is built
        fresh = RandomInitModel(self.params, self.plan, self.session)
        return parallelize(fresh, self.params, self.spec.dtype, self.world)

    def step(self, number: int) -> Step:
        size, length = self.params.global_batch_size, self.params.seq_len
        tokens = size * length
        flops = self._cost.flops(tokens, tokens, size * length**2)
        return Step(self._batches("training", number), size, tokens, tokens, tokens, flops)

    def after_step(self, number: int, parallel: ParallelModel) -> None:
        is_due = self.params.eval_interval and number % self.params.eval_interval == 0
        if is_due and number < self.max_steps and "validation" in self._corpora:
            self._evaluate("validation", number, parallel)

    def finish(self, parallel: ParallelModel) -> dict[str, float] | None:
        if self.params.save_model:
            save_sharded(parallel, self.session.run_dir / "model")
        parts = [part for part in _PARTS[1:] if part in self._corpora]
        return {f"{p}_loss": self._evaluate(p, self.max_steps, parallel) for p in parts} or None

    def _open_corpora(self) -> dict[str, Corpus]:
        params, shares = self.params, self.params.split_shares()
        if params.dataset == SYNTHETIC:
            self.session.stand_ins.append("synthetic tokens")
            return {
                part: SyntheticCorpus(params.seed, number, params.seq_len, self._vocabulary)
                for number, part in enumerate(_PARTS)
                if shares[number]
            }
        layout, corpora = read_layout(params.dataset), dict[str, Corpus]()
        spans = self.world.on_rank0(lambda: split_spans(layout, shares))
        for part, share, span in zip(_PARTS, shares, spans, strict=True):
            if share and len(span) < 2:
                raise UserError(
                    f"split={params.split} leaves no {part} data of the {layout.documents} "
                    f"documents in {layout.index}. Change it."
                )
            if share:
                corpora[part] = MegatronCorpus(layout, span, params.seq_len, self._vocabulary)
        self.data = {"documents": layout.documents, "tokens": len(spans[0]), "skipped": 0}
        return corpora

    def _batches(self, part: str, number: int) -> list[MicroBatch]:
        params, corpus = self.params, self._corpora[part]
        own = params.grad_accum * params.batch_size
        start = (number - 1) * params.global_batch_size + self.world.rank // params.tp * own
        chosen = samples_at(params.seed, corpus.samples, start, own).tolist()
        tokens = torch.from_numpy(np.stack([corpus.sample(each) for each in chosen]))
        return [
            {"tokens": batch[:, :-1].contiguous(), "labels": batch[:, 1:].contiguous()}
            for batch in tokens.split(params.batch_size)
        ]

    def _evaluate(self, part: str, step: int, parallel: ParallelModel) -> float:
        params, device = self.params, self.world.device
        total = torch.zeros((), device=device)
        for number in range(1, params.eval_iters + 1):
            self.session.expect_setup(f"evaluating after step {step}")
            for batch in self._batches(part, number):
                with torch.no_grad(), parallel.micro_batch(is_last=True):
                    total += parallel.loss(on_device(batch, device))
                end_graph(device)
        dist.all_reduce(total)
        tokens = params.eval_iters * params.global_batch_size * params.seq_len
        loss = total.item() / params.tp / tokens
        self.session.record("evaluation", step=step, split=part, loss=loss)
        self.session.say(f"{part} loss after step {step}: {loss:.4f}")
        return loss
