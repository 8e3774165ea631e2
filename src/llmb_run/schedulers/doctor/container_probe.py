"""Imports the modules named in its arguments, and prints what it finds as one line of JSON.

The doctor runs it in a job's container, beside a copy of contract/libraries.py. It imports nothing
else of ours, and must start on a Python that is too old for the job.
"""

import importlib
import json
import sys

MARK = "llmb-probe "


def main() -> None:
    modules = sys.argv[1:]
    errors = {}
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a library that does not match its driver may raise anything
            errors[module] = f"{type(error).__name__}: {error}"
    outdated = []
    gpus = None
    if tuple(sys.version_info) >= (3, 10):
        outdated = importlib.import_module("libraries").outdated(modules)
    if "torch" in modules and "torch" not in errors:
        gpus = sys.modules["torch"].cuda.device_count()
    found = {"python": sys.version_info[:2], "errors": errors, "outdated": outdated, "gpus": gpus}
    print("\n" + MARK + json.dumps(found))


if __name__ == "__main__":
    main()
