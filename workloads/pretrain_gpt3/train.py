"""GPT-3 pretraining. It also accepts the Megatron-LM flags that match one of our parameters."""

from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain


class Gpt3(Pretrain):
    """Trains GPT-3 from random weights. Each size's architecture is in metadata.yaml."""

    flag_aliases = {
        "--tensor-model-parallel-size": "tp",
        "--micro-batch-size": "batch_size",
        "--seq-length": "seq_len",
        "--train-iters": "max_steps",
        "--lr-decay-iters": "lr_decay_steps",
        "--data-path": "dataset",
        "--distributed-backend": "backend",
        "--lr": "learning_rate",
        "--lr-decay-style": "lr_schedule",
        "--min-lr": "min_learning_rate",
        "--clip-grad": "max_grad_norm",
        "--save-interval": "checkpoint_interval",
    }


if __name__ == "__main__":
    main(Gpt3)
