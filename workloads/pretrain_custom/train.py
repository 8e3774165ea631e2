"""Pretraining of the user's own model."""

from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain


class Custom(Pretrain):
    """Trains the architecture in a transformers config.json from random weights."""


if __name__ == "__main__":
    main(Custom)
