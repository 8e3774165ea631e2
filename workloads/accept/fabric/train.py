"""Tests the links and switches, for `llmb-run accept`."""

from llmb_run.checks.pairs import Pairs
from llmb_run.train.entry import main

if __name__ == "__main__":
    main(Pairs)
