"""Serves a model from each group of devices, and measures it with AIPerf."""

from llmb_run.checks import main
from llmb_run.checks.serving.check import ServingCheck

if __name__ == "__main__":
    main(ServingCheck)
