"""Where the serving benchmark finds AIPerf and llama.cpp, for the installer and the job alike.

AIPerf gets an environment of its own, since it needs huggingface_hub 1 and vLLM needs version 2.
The installer puts it in the install's cache, which containers mount, so nodes can stay offline.
"""

from pathlib import Path

# We read its files and its log, so a new release must be tested first.
AIPERF_RELEASE = "0.13"
AIPERF_REQUIREMENT = f"aiperf=={AIPERF_RELEASE}.*"
AIPERF_PYTHONS = ">=3.11,<3.14"
# The Python of the engines' images.
IMAGE_PYTHON = "3.12"
# Tells the job the folder that has the installer's copies of AIPerf.
AIPERF_HOME = "LLMB_AIPERF_HOME"
LLAMA_SERVER = "llama-server"
GET_LLAMA_CPP = "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`."


def aiperf_venv(home: Path) -> Path:
    """The environment for jobs that run outside containers."""
    return home / f"{AIPERF_RELEASE}-venv"


def aiperf_packages(home: Path, python: str, machine: str) -> Path:
    """The packages for a container's Python, since an environment's own is not visible there."""
    return home / f"{AIPERF_RELEASE}-python{python}-{machine}"
