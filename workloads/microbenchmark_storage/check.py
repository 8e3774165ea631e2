"""Tests file systems from all nodes. `llmb-run accept` runs this as its storage stage."""

from llmb_run.checks import main
from llmb_run.checks.storage.check import StorageCheck

if __name__ == "__main__":
    main(StorageCheck)
