"""Gives a copy of a file the bytecode of its original.

Each test has a new snapshot of our code, and some a new environment. Compiling their files takes
longer than running them.
"""

import _imp
import os
from importlib.machinery import SourceFileLoader

_SOURCE = os.path.normpath(f"{__file__}/../../../../../src")


def borrow():
    originals = {"/llmb_run/": f"{_SOURCE}/llmb_run"}
    if libraries := os.environ.get("WARM_LIBRARIES"):
        originals["/site-packages/"] = libraries
    compile_source = SourceFileLoader.source_to_code

    def source_to_code(self, data, path, *more, **options):
        for marker, folder in originals.items():
            _, is_inside, name = str(path).rpartition(marker)
            original = f"{folder}/{name}"
            is_copy = is_inside and original != str(path) and os.path.isfile(original)
            if is_copy and self.get_data(original) == data:
                code = SourceFileLoader("original", original).get_code("original")
                _imp._fix_co_filename(code, str(path))
                return code
        return compile_source(self, data, path, *more, **options)

    SourceFileLoader.source_to_code = source_to_code
