"""Tests the links and switches, for `llmb-run accept`."""

from llmb_run.checks.pairs import Pairs
from llmb_run.train.entry import main


class Fabric(Pairs):
    """A workload's metadata is looked for beside its class."""


if __name__ == "__main__":
    main(Fabric)
