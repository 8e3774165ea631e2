"""How a job's ranks share a model, as the planner, the estimate and the trainer all see it."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

AXES = ("tp", "cp", "pp", "ep", "dp_replicate")


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism.

    Ranks are numbered with tp innermost, and then cp, dp_shard, dp_replicate and pp, so the
    busiest groups are the closest. `ep` adds no ranks: it regroups those of tp, cp and dp_shard.
    """

    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    # Whether each rank of a pipeline has two stages, and not one.
    interleaved: bool = False

    @property
    def size(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        """The ranks that have the same layers."""
        return self.dp_replicate * self.shard_ranks

    @property
    def shard_ranks(self) -> int:
        """The ranks that together hold one copy of their layers."""
        return self.dp_shard * self.cp * self.tp

    @property
    def data_ranks(self) -> int:
        """The groups of ranks that read different sequences."""
        return self.dp_replicate * self.dp_shard

    @property
    def stages_per_rank(self) -> int:
        return 2 if self.interleaved and self.pp > 1 else 1

    @property
    def stages(self) -> int:
        return self.pp * self.stages_per_rank

    def pipeline_rank(self, rank: int) -> int:
        return rank // self.stage_ranks

    def data_rank(self, rank: int) -> int:
        return rank // (self.cp * self.tp) % self.data_ranks

    def context_rank(self, rank: int) -> int:
        return rank // self.tp % self.cp

    def stages_of(self, pipeline_rank: int, layers: int) -> dict[int, range]:
        """The blocks of each stage that this rank of a pipeline has, by the stage's number."""
        spans = _split(layers, self.stages)
        return {stage: spans[stage] for stage in range(pipeline_rank, self.stages, self.pp)}

    def blocks_of(self, pipeline_rank: int, layers: int, recomputed: int) -> tuple[int, int]:
        """How many blocks this rank of a pipeline has, and how many of them it recomputes."""
        stages = _split(layers, self.stages)[pipeline_rank :: self.pp]
        again = [recomputed_in(stage, recomputed, layers) for stage in stages]
        return sum(map(len, stages)), sum(map(len, again))

    def fullest_pipeline_ranks(self, layers: int) -> set[int]:
        """Those that may have the most to do or to hold: the ends, and the one with most blocks."""
        return {0, _with_most_blocks(layers, self.stages, self.pp), self.pp - 1}

    def passes_in_flight(self, pipeline_rank: int, micro_batches: int) -> int:
        """The most forward passes of a stage that wait on this rank for their backward pass."""
        later_ranks = self.pp - 1 - pipeline_rank
        if self.stages_per_rank == 1:
            return min(later_ranks + 1, micro_batches)
        per_round = micro_batches // max(micro_batches // self.pp, 1)
        return min(per_round + 2 * later_ranks + 1, 2 * micro_batches)

    def describe(self) -> str:
        """The degrees above 1, such as `dp_shard=8 tp=8 pp=8 interleaved`."""
        degrees = {name: getattr(self, name) for name in ("dp_replicate", "dp_shard", *AXES)}
        words = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
        if self.stages_per_rank > 1:
            words.append("interleaved")
        return " ".join(words) or "one device"


def recomputed_in(stage: range, recomputed: int, layers: int) -> range:
    """A stage's share of the model's recomputed blocks.

    They are its first, since those would hold their activations the longest.
    """
    return stage[: math.ceil(recomputed * len(stage) / layers)]


@cache
def _split(layers: int, stages: int) -> list[range]:
    """Where there are blocks enough, the embedding and the head each take the place of one."""
    ends = 1 if layers + 2 >= 2 * stages else 0
    cuts = [math.ceil(stage * (layers + 2 * ends) / stages) - ends for stage in range(1, stages)]
    return [range(start, stop) for start, stop in pairwise([0, *cuts, layers])]


@cache
def _with_most_blocks(layers: int, stages: int, pp: int) -> int:
    return max(range(pp), key=lambda rank: sum(map(len, _split(layers, stages)[rank::pp])))
