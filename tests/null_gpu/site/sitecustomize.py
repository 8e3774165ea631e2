"""Applies null_patches.py in every Python on the null device, as its modules are imported."""

import importlib.machinery
import sys

from null_patches import AFTER_IMPORT


class PatchingFinder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target) if name in AFTER_IMPORT else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module):
                load(module)
                AFTER_IMPORT[name](module)

            spec.loader.exec_module = load_and_patch
        return spec

    @classmethod
    def find_distributions(cls, *args, **kwargs):
        return []


sys.meta_path.insert(0, PatchingFinder)
