"""The example files that come with llmb-run, and copying them to where the user can edit them."""

from pathlib import Path

from llmb_run.config.workload.recipe import BUNDLED
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically

# Beside the workloads, in a wheel as in a checkout.
EXAMPLES = BUNDLED.with_name("examples")


def copy_examples(folder: Path, force: bool) -> list[Path]:
    """Copy the examples into a folder, and return their paths.

    Without `force`, nothing is written if that would replace a file that differs.
    """
    texts = {
        folder / path.relative_to(EXAMPLES): path.read_text(encoding="utf-8")
        for path in sorted(EXAMPLES.rglob("*"))
        if path.is_file()
    }
    if not texts:
        raise UserError(f"{EXAMPLES} is missing or empty. Install llmb-run again.")
    for path, text in texts.items():
        if not force and path.exists() and path.read_bytes() != text.encode():
            raise UserError(f"{path} exists with other content. Give another folder, or --force.")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text, 0o777 if text.startswith("#!") else 0o666)
    return list(texts)
