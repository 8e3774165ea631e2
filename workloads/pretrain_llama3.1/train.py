"""Llama 3.1 pretraining."""

from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain


class Llama(Pretrain):
    """Trains Llama 3.1 from random weights. Each size's architecture is in metadata.yaml."""


if __name__ == "__main__":
    main(Llama)
