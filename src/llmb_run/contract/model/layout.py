"""How a job's ranks share a model. The planner, the estimates and the trainer all use it."""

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
    # Whether each rank of a pipeline has two stages instead of one.
    interleaved: bool = False

    @property
    def size(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        """The number of ranks that have the same layers."""
        return self.dp_replicate * self.shard_ranks

    @property
    def shard_ranks(self) -> int:
        """The number of ranks that together hold one copy of their layers."""
        return self.dp_shard * self.cp * self.tp

    @property
    def data_ranks(self) -> int:
        """The number of groups of ranks that read different sequences."""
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
        """Return the blocks of each of this pipeline rank's stages, by stage number."""
        spans = _split(layers, self.stages)
        return {stage: spans[stage] for stage in range(pipeline_rank, self.stages, self.pp)}

    def blocks_of(self, pipeline_rank: int, layers: int, recomputed: int) -> tuple[int, int]:
        """Return how many blocks this pipeline rank has, and how many of them it recomputes."""
        stages = _split(layers, self.stages)[pipeline_rank :: self.pp]
        again = [recomputed_in(stage, recomputed, layers) for stage in stages]
        return sum(map(len, stages)), sum(map(len, again))

    def fullest_pipeline_ranks(self, layers: int) -> set[int]:
        """Return the ranks that may be the busiest: both ends, and the one with most blocks."""
        return {0, _with_most_blocks(layers, self.stages, self.pp), self.pp - 1}

    def passes_in_flight(self, pipeline_rank: int, micro_batches: int) -> int:
        """Return the peak number of forward passes on this rank that await a backward pass."""
        later_ranks = self.pp - 1 - pipeline_rank
        if self.stages_per_rank == 1:
            return min(later_ranks + 1, micro_batches)
        per_round = micro_batches // max(micro_batches // self.pp, 1)
        return min(per_round + 2 * later_ranks + 1, 2 * micro_batches)

    def describe(self) -> str:
        """Return the degrees above 1 as text, such as `dp_shard=8 tp=8 pp=8 interleaved`."""
        degrees = {name: getattr(self, name) for name in ("dp_replicate", "dp_shard", *AXES)}
        words = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
        if self.stages_per_rank > 1:
            words.append("interleaved")
        return " ".join(words) or "one device"


def recomputed_in(stage: range, recomputed: int, layers: int) -> range:
    """Return the blocks of a stage that are recomputed.

    They are the stage's first blocks, since those would hold their activations the longest.
    """
    return stage[: math.ceil(recomputed * len(stage) / layers)]


@cache
def _split(layers: int, stages: int) -> list[range]:
    """Split blocks into stages. Given enough, the embedding and the head each count as one."""
    ends = 1 if layers + 2 >= 2 * stages else 0
    cuts = [math.ceil(stage * (layers + 2 * ends) / stages) - ends for stage in range(1, stages)]
    return [range(start, stop) for start, stop in pairwise([0, *cuts, layers])]


@cache
def _with_most_blocks(layers: int, stages: int, pp: int) -> int:
    return max(range(pp), key=lambda rank: sum(map(len, _split(layers, stages)[rank::pp])))
