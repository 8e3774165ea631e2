"""Qwen3 pretraining, as a mixture of experts."""

from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain


class Qwen3(Pretrain):
    """Trains Qwen3 from random weights. Each size's architecture is in metadata.yaml."""


if __name__ == "__main__":
    main(Qwen3)
