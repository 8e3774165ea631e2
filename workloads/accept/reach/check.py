"""Finds which nodes reach which, for `llmb-run accept`."""

from llmb_run.checks import main
from llmb_run.checks.reach import Reach

if __name__ == "__main__":
    main(Reach)
