"""Gets a model into the form that an engine loads. The installer runs this with a spec's file."""

import hashlib
import json
import os
import sys
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import atomic_folder
from llmb_run.contract.params.serving import LLAMA_CPP, ServingParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.train.hub import fetch_model


def prepared_model(spec: JobSpec) -> Path:
    """Return the model's folder or GGUF file, downloading and converting it if necessary."""
    params = ServingParams.of(spec.params)
    if params.model.startswith("/") and not Path(params.model).exists():
        raise UserError(f"{params.model} does not exist here. Put it where all nodes can read it.")
    if params.is_gguf:
        return Path(params.model)
    folder = fetch_model(params.model)
    return _converted(folder, spec.dtype) if params.engine == LLAMA_CPP else folder


def vocabulary_size(folder: Path) -> int:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return int(config.get("text_config", config)["vocab_size"])
    except (OSError, ValueError, KeyError):
        raise UserError(f"{folder}/config.json gives no vocab_size. Add it.") from None


def _converted(folder: Path, dtype: str) -> Path:
    """Convert the model once for each dtype and state of its files."""
    from llmb_run.checks.serving.gguf import convert  # the other engines need no numpy here

    files = sorted(path for path in folder.iterdir() if path.is_file())
    state = [(str(path), path.stat().st_size, int(path.stat().st_mtime)) for path in files]
    name = f"{hashlib.sha256(repr(state).encode()).hexdigest()[:16]}-{dtype}"
    home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
    target = home / "llmb-gguf" / name / "model.gguf"
    if not target.exists():
        print(f"Converting {folder} to {target}.")
        with atomic_folder(target.parent) as draft:
            convert(folder, draft / target.name, dtype)
    return target


if __name__ == "__main__":
    try:
        prepared_model(JobSpec.load(Path(sys.argv[1])))
    except UserError as failure:
        sys.exit(f"ERROR: {failure}")
