"""Times and checks collectives, for `llmb-run accept`."""

from llmb_run.checks.collectives import Collectives
from llmb_run.train.entry import main


class AllNodes(Collectives):
    """A subclass is needed here, since metadata.yaml is read from the class's folder."""


if __name__ == "__main__":
    main(AllNodes)
