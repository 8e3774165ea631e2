"""Llama 3.1 pretraining."""

from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain


class Llama(Pretrain):
    plan = {
        "embedding": "lookup",
        "*norm": "sequence",
        "*.attention": "gather",
        "*.query": "column",
        "*.key": "column",
        "*.value": "column",
        "*.mlp": "gather",
        "*.gate": "column",
        "*.up": "column",
        "*.out": "row",
        "head_input": "gather",
        "head": "column",
    }


if __name__ == "__main__":
    main(Llama)
