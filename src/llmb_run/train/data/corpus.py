"""Token streams, cut into samples that span documents and overlap by one token."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import HEADER, IndexLayout
from llmb_run.train.data.order import derived_seed

_ENTRIES_PER_CHUNK = 1 << 20


class Corpus(Protocol):
    """A number of samples, each of seq_len + 1 tokens."""

    @property
    def samples(self) -> int: ...

    def sample(self, number: int) -> NDArray[np.int64]: ...


class SyntheticCorpus:
    """Random tokens in which lower ids are more frequent, so that the loss can fall."""

    samples = 2**40

    def __init__(self, seed: int, part: int, seq_len: int, vocabulary: int) -> None:
        self._seed = seed
        self._part = part
        self._seq_len = seq_len
        self._vocabulary = vocabulary

    def sample(self, number: int) -> NDArray[np.int64]:
        # RandomState's stream is frozen, so a run resumed under another NumPy sees the same data.
        rng = np.random.RandomState(divmod(derived_seed(self._seed, self._part, number), 2**32))
        return (self._vocabulary ** rng.random_sample(self._seq_len + 1)).astype(np.int64) - 1


class MegatronCorpus:
    """The samples in a span of a Megatron .bin file, which is mapped into memory."""

    def __init__(self, layout: IndexLayout, span: range, seq_len: int, vocabulary: int) -> None:
        self._tokens = np.memmap(layout.tokens, layout.token_type, "r")[span.start : span.stop]
        self._layout = layout
        self._seq_len = seq_len
        self._vocabulary = vocabulary
        self.samples = max((len(span) - 1) // seq_len, 1)

    def sample(self, number: int) -> NDArray[np.int64]:
        positions = number * self._seq_len + np.arange(self._seq_len + 1)
        # A corpus shorter than one sample wraps around.
        tokens = np.asarray(self._tokens[positions % len(self._tokens)], np.int64)
        if tokens.min() < 0 or tokens.max() >= self._vocabulary:
            raise UserError(
                f"{self._layout.tokens} contains token id {tokens.max()}, but the model has only "
                f"{self._vocabulary} tokens. Rebuild the file with this model's tokenizer."
            )
        return tokens


def split_spans(layout: IndexLayout, shares: Sequence[float]) -> list[range]:
    """Split the documents by these shares, and return each part's span of tokens.

    It first checks that the index's lengths and offsets agree.
    """
    lengths = _array(layout, "<i4", HEADER.size, layout.sequences)
    offsets = _array(layout, "<i8", layout.offsets_at, layout.sequences)
    first_sequences = _array(layout, "<i8", layout.documents_at, layout.documents + 1)
    if not _is_consistent(layout, lengths, offsets, first_sequences):
        raise UserError(f"{layout.index} is damaged: its lengths and offsets disagree. Rebuild it.")

    def first_token(share: float) -> int:
        sequence = first_sequences[round(share * layout.documents)]
        offset = offsets[sequence] if sequence < layout.sequences else layout.tokens.stat().st_size
        return int(offset) // layout.token_bytes

    boundaries = [first_token(share) for share in accumulate([0, *shares])]
    return [range(start, end) for start, end in pairwise(boundaries)]


def _is_consistent(
    layout: IndexLayout, lengths: NDArray[Any], offsets: NDArray[Any], first_sequences: NDArray[Any]
) -> bool:
    if offsets[0] != 0 or first_sequences[0] != 0 or first_sequences[-1] != layout.sequences:
        return False
    for start in range(0, layout.sequences - 1, _ENTRIES_PER_CHUNK):
        gaps = np.diff(offsets[start : start + _ENTRIES_PER_CHUNK + 1]) // layout.token_bytes
        if not np.array_equal(gaps, lengths[start : start + len(gaps)]):
            return False
    return True


def _array(layout: IndexLayout, dtype: str, offset: int, count: int) -> NDArray[Any]:
    return np.memmap(layout.index, dtype, "r", offset, (count,))
