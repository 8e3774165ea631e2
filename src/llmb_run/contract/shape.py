"""The sizes of a decoder, read from a transformers configuration."""

from dataclasses import dataclass

from llmb_run.contract.files import Json
from llmb_run.contract.flops import ModelCost


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    tied: bool
    # GPT's learned positions come with biases, LayerNorm and a GELU. Without them it is a Llama.
    positions: int = 0

    @classmethod
    def of(cls, architecture: Json) -> "Shape":
        vocabulary, is_gpt = architecture["vocab_size"], architecture["model_type"] == "gpt2"
        return cls(
            layers=architecture["num_hidden_layers"],
            hidden=architecture["hidden_size"],
            heads=architecture["num_attention_heads"],
            kv_heads=architecture.get("num_key_value_heads") or architecture["num_attention_heads"],
            mlp=architecture["intermediate_size"],
            vocabulary=vocabulary + -vocabulary % architecture.get("pad_vocab_to", 1),
            tied=architecture.get("tie_word_embeddings", False),
            positions=architecture["max_position_embeddings"] if is_gpt else 0,
        )

    @property
    def is_gpt(self) -> bool:
        return self.positions > 0

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def block_matrices(self) -> int:
        return self.hidden * (2 * self.hidden + 2 * self.kv_width + (3 - self.is_gpt) * self.mlp)

    @property
    def block_parameters(self) -> int:
        biases = 5 * self.hidden + 2 * self.kv_width + self.mlp if self.is_gpt else 0
        return self.block_matrices + 2 * self.hidden + biases

    @property
    def outer_parameters(self) -> int:
        """The embeddings, the head and the last norm."""
        return ((2 - self.tied) * self.vocabulary + self.positions + 1 + self.is_gpt) * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.block_parameters + self.outer_parameters

    def cost(self) -> ModelCost:
        head = self.vocabulary * self.hidden
        return ModelCost(self.layers * self.block_matrices, 0, head, True, self.layers, self.hidden)
