"""Pretraining of the architecture given in the spec."""

from typing import ClassVar

import numpy as np
import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import read_layout
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params.base import SYNTHETIC
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.train.checkpoint import save_sharded
from llmb_run.train.data.corpus import Corpus, MegatronCorpus, SyntheticCorpus, split_spans
from llmb_run.train.data.order import MicroBatch, StepData, samples_at
from llmb_run.train.loop import train
from llmb_run.train.models.random_init import RandomInitModel
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.parallelize import parallelize_decoder
from llmb_run.train.parallel.plan import Plan
from llmb_run.train.session import Session
from llmb_run.train.workload import Task

_PARTS = ("training", "validation", "test")


class Pretrain(Task):
    """The base class of pretraining workloads, which train our decoder from random weights."""

    # The tensor-parallel style of each module, in place of the decoder's default plan.
    plan: ClassVar[Plan | None] = None
    params: PretrainParams

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        assert self.spec.architecture
        self.params = PretrainParams.of(self.spec.params)
        self.max_steps = self.params.max_steps
        shape = Shape.of(self.spec.architecture)
        self.parameter_count = {"total": shape.parameters, "active": shape.active_parameters}
        self._cost = shape.cost()
        self._layout = self.params.layout_at(self.world.size)
        if shape.experts and self.params.is_balanced:
            session.stand_ins.append("balanced routing in place of the router's choice")
        self._vocabulary: int = self.spec.architecture["vocab_size"]

    def run(self) -> int:
        return train(self)

    def build(self) -> ParallelModel:
        self._corpora = self._open_corpora()
        # A corpus made with another tokenizer should fail before the model is built.
        self._batches("training", 1)
        builder = RandomInitModel(self.params, self.plan, self.session)
        parallel = parallelize_decoder(builder, self.params, self.spec.dtype, self.world)
        builder.initialise()
        return parallel

    def step(self, number: int) -> StepData:
        samples = self.params.global_batch_size
        tokens = samples * self.params.seq_len
        return StepData(
            self._batches("training", number),
            samples=samples,
            tokens=tokens,
            supervised_tokens=tokens,
            padded_tokens=tokens,
            flops=self._cost.flops(tokens, tokens, samples * self.params.seq_len**2),
        )

    def after_step(self, number: int, parallel: ParallelModel) -> None:
        interval = self.params.eval_interval
        is_due = interval > 0 and number % interval == 0
        if is_due and number < self.max_steps and "validation" in self._corpora:
            self._evaluate("validation", number, parallel)

    def finish(self, parallel: ParallelModel) -> dict[str, float] | None:
        if self.params.save_model:
            save_sharded(parallel, self.session.run_dir / "model")
        losses = {
            f"{part}_loss": loss
            for part in ("validation", "test")
            if part in self._corpora
            and (loss := self._evaluate(part, self.max_steps, parallel)) is not None
        }
        return losses or None

    def _open_corpora(self) -> dict[str, Corpus]:
        params = self.params
        shares = params.split_shares()
        if params.dataset == SYNTHETIC:
            self.session.stand_ins.append("synthetic tokens")
            return {
                part: SyntheticCorpus(params.seed, number, params.seq_len, self._vocabulary)
                for number, part in enumerate(_PARTS)
                if shares[number]
            }
        layout = read_layout(params.dataset)
        corpora: dict[str, Corpus] = {}
        spans = self.world.on_rank0(lambda: split_spans(layout, shares))
        for part, share, span in zip(_PARTS, shares, spans, strict=True):
            if share and len(span) < 2:
                raise UserError(
                    f"split={params.split} leaves no {part} data from the {layout.documents} "
                    f"documents in {layout.index}. Give that part a larger share."
                )
            if share:
                corpora[part] = MegatronCorpus(layout, span, params.seq_len, self._vocabulary)
        self.data = {"documents": layout.documents, "tokens": len(spans[0]), "skipped": 0}
        return corpora

    def _batches(self, part: str, number: int) -> list[MicroBatch]:
        """Return this rank's micro-batches of global batch `number` of a corpus."""
        params = self.params
        corpus = self._corpora[part]
        per_rank = params.grad_accum * params.batch_size
        data_rank = self._layout.data_rank(self.world.rank)
        start = (number - 1) * params.global_batch_size + data_rank * per_rank
        chosen = samples_at(params.seed, corpus.samples, start, per_rank).tolist()
        tokens = torch.from_numpy(np.stack([corpus.sample(index) for index in chosen]))
        # This rank's slice of each sequence, and one token more for its last label.
        length = params.seq_len // params.cp
        tokens = tokens.narrow(1, self._layout.context_rank(self.world.rank) * length, length + 1)
        return [
            {"tokens": batch[:, :-1].contiguous(), "labels": batch[:, 1:].contiguous()}
            for batch in tokens.split(params.batch_size)
        ]

    def _evaluate(self, part: str, step: int, parallel: ParallelModel) -> float | None:
        """Return the mean loss, or None if the job must stop and needs the time to checkpoint."""
        # The last step completes the run despite a stop request, so the evaluation must finish.
        can_stop = step + 1 < self.max_steps
        params = self.params
        total = torch.zeros((), device=self.world.device)
        for number in range(1, params.eval_iters + 1):
            self.session.expect_setup(f"evaluating after step {step}")
            if can_stop and any(self.world.all_gather_scalar(self.is_asked_to_stop())):
                self.session.say(f"Skipping the evaluation after step {step}: the job must stop.")
                return None
            total += parallel.evaluate(self._batches(part, number), self.session.watchdog.progress)
        dist.all_reduce(total)
        tokens = params.eval_iters * params.global_batch_size * params.seq_len
        loss = total.item() / tokens
        self.session.record("evaluation", step=step, split=part, loss=loss)
        self.session.say(f"{part} loss after step {step}: {loss:.4f}")
        return loss
