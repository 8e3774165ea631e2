"""Model FLOPs of a training step: forward and backward, without recomputation."""

from dataclasses import dataclass

CONVENTION = "6W+A"


@dataclass(frozen=True)
class ModelCost:
    """Counts of the weights that take part in matmuls, and the shape of attention."""

    trained_weights: int
    frozen_weights: int
    head_weights: int
    head_is_trained: bool
    layers: int
    attention_width: int  # heads × head size

    def flops(self, tokens: int, head_tokens: int, squared_lengths: int) -> int:
        """Return the model FLOPs of training on `tokens`, of which `head_tokens` get logits.

        `squared_lengths` is the sum of length² over the sequences, padding left out.
        """
        # A frozen weight needs no gradient, which saves one matmul of three.
        body = 6 * self.trained_weights + 4 * self.frozen_weights
        head = (6 if self.head_is_trained else 4) * self.head_weights
        attention = 12 * self.layers * self.attention_width
        return body * tokens + head * head_tokens + attention * squared_lengths
