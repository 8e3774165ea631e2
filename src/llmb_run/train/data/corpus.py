"""Streams of tokens, cut into samples that run across documents and overlap by one token."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import HEADER, Layout
from llmb_run.train.data.order import derived_seed

_ENTRIES_AT_ONCE = 1 << 20


class Corpus(Protocol):
    @property
    def samples(self) -> int: ...

    def sample(self, number: int) -> NDArray[np.int64]: ...


class SyntheticCorpus:
    """Frequencies fall with the ids, as those of words do, so there is something to learn."""

    samples = 2**40

    def __init__(self, seed: int, part: int, seq_len: int, vocabulary: int) -> None:
        self._seed, self._seq_len, self._vocabulary = (seed, part), seq_len, vocabulary

    def sample(self, number: int) -> NDArray[np.int64]:
        # RandomState's stream is frozen, so a run resumed under another NumPy sees the same data.
        random = np.random.RandomState(divmod(derived_seed(*self._seed, number), 2**32))
        return (self._vocabulary ** random.random_sample(self._seq_len + 1)).astype(np.int64) - 1


class MegatronCorpus:
    def __init__(self, layout: Layout, span: range, seq_len: int, vocabulary: int) -> None:
        self._tokens = np.memmap(layout.tokens, layout.token_type, "r")[span.start : span.stop]
        self._layout, self._seq_len, self._vocabulary = layout, seq_len, vocabulary
        self.samples = max((len(span) - 1) // seq_len, 1)

    def sample(self, number: int) -> NDArray[np.int64]:
        places = number * self._seq_len + np.arange(self._seq_len + 1)
        # A corpus shorter than one sample runs on into its next epoch.
        tokens = np.asarray(self._tokens[places % len(self._tokens)], np.int64)
        if tokens.min() < 0 or tokens.max() >= self._vocabulary:
            raise UserError(
                f"{self._layout.tokens} holds token {tokens.max()}, and the model knows "
                f"{self._vocabulary}. Build it with this model's tokenizer."
            )
        return tokens


def split_spans(layout: Layout, shares: Sequence[float]) -> list[range]:
    """The tokens of each share of the documents, after checking that the index is sound."""
    lengths = _array(layout, "<i4", HEADER.size, layout.sequences)
    offsets = _array(layout, "<i8", layout.offsets_at, layout.sequences)
    firsts = _array(layout, "<i8", layout.documents_at, layout.documents + 1)
    sound = offsets[0] == 0 and firsts[0] == 0 and firsts[-1] == layout.sequences
    for start in range(0, layout.sequences - 1, _ENTRIES_AT_ONCE):
        gaps = np.diff(offsets[start : start + _ENTRIES_AT_ONCE + 1]) // layout.token_bytes
        sound = sound and np.array_equal(gaps, lengths[start : start + len(gaps)])
    if not sound:
        raise UserError(f"{layout.index} is damaged: its lengths and offsets disagree. Remake it.")

    def first_token(share: float) -> int:
        sequence = firsts[round(share * layout.documents)]
        at = offsets[sequence] if sequence < layout.sequences else layout.tokens.stat().st_size
        return int(at) // layout.token_bytes

    return [range(*ends) for ends in pairwise(map(first_token, accumulate([0, *shares])))]


def _array(layout: Layout, kind: str, offset: int, count: int) -> NDArray[Any]:
    return np.memmap(layout.index, kind, "r", offset, (count,))
