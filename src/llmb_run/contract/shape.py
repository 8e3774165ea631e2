"""The sizes of a decoder, read from a transformers configuration."""

from dataclasses import dataclass

from llmb_run.contract.files import Json
from llmb_run.contract.flops import ModelCost


@dataclass(frozen=True)
class Shape:
    """The dimensions of a GPT or Llama decoder, and the parameter counts that follow."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    # The width of the MLP's inner layer.
    mlp: int
    vocabulary: int
    # Whether the head shares the embedding's matrix.
    tied: bool
    # GPT's learned positions come with biases, LayerNorm and a GELU. Without them it is a Llama.
    positions: int = 0

    @classmethod
    def of(cls, architecture: Json) -> "Shape":
        """Read a transformers configuration. Raises KeyError if it lacks a size."""
        vocabulary = architecture["vocab_size"]
        padding = -vocabulary % architecture.get("pad_vocab_to", 1)
        is_gpt = architecture["model_type"] == "gpt2"
        return cls(
            layers=architecture["num_hidden_layers"],
            hidden=architecture["hidden_size"],
            heads=architecture["num_attention_heads"],
            kv_heads=architecture.get("num_key_value_heads") or architecture["num_attention_heads"],
            mlp=architecture["intermediate_size"],
            vocabulary=vocabulary + padding,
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
        """The output features of the key projection, and of the value projection."""
        return self.kv_heads * self.head_size

    @property
    def block_matrices(self) -> int:
        """The weights in one block's linear layers."""
        attention = self.hidden * (2 * self.hidden + 2 * self.kv_width)
        mlp_layers = 2 if self.is_gpt else 3  # Llama's has a gate
        return attention + mlp_layers * self.hidden * self.mlp

    @property
    def block_parameters(self) -> int:
        """All parameters of one block: its matrices, its two norms and any biases."""
        count = self.block_matrices + 2 * self._norm_parameters
        if self.is_gpt:
            attention_biases = 2 * self.hidden + 2 * self.kv_width
            mlp_biases = self.mlp + self.hidden
            count += attention_biases + mlp_biases
        return count

    @property
    def outer_parameters(self) -> int:
        """The parameters outside the blocks: the embeddings, the head and the last norm."""
        embeddings = (self.vocabulary + self.positions) * self.hidden
        head = 0 if self.tied else self.vocabulary * self.hidden
        return embeddings + head + self._norm_parameters

    @property
    def parameters(self) -> int:
        return self.layers * self.block_parameters + self.outer_parameters

    def cost(self) -> ModelCost:
        """What the count of FLOPs needs, for training every weight."""
        return ModelCost(
            trained_weights=self.layers * self.block_matrices,
            frozen_weights=0,
            head_weights=self.vocabulary * self.hidden,
            head_is_trained=True,
            layers=self.layers,
            attention_width=self.hidden,
        )

    @property
    def _norm_parameters(self) -> int:
        """LayerNorm has a weight and a bias; RMSNorm has only the weight."""
        return 2 * self.hidden if self.is_gpt else self.hidden
