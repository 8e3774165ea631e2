"""Tests the links and switches, for `llmb-run accept`."""

from llmb_run.checks.pairs import Pairs
from llmb_run.train.entry import main


class Fabric(Pairs):
    """A subclass is needed here, since metadata.yaml is read from the class's folder."""


if __name__ == "__main__":
    main(Fabric)
