"""Times and checks collectives, for `llmb-run accept`."""

from llmb_run.checks.collectives import Collectives
from llmb_run.train.entry import main

if __name__ == "__main__":
    main(Collectives)
