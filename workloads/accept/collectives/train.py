"""Times and checks collectives, for `llmb-run accept`."""

from llmb_run.checks.collectives import Collectives
from llmb_run.train.entry import main


class AllNodes(Collectives):
    """A workload's metadata is looked for beside its class."""


if __name__ == "__main__":
    main(AllNodes)
