"""Caches for pure functions that thousands of commands call alike within the tests' process.

A command that runs as a process of its own has none of them.
"""

import contextlib
import functools
import pickle
from unittest import mock

from llmb_run import yamlfile
from llmb_run.config.cluster import acceptance
from llmb_run.contract.kinds import pretrain
from llmb_run.runs import snapshot
from support import ROOT


def _remembered(function, applies=lambda *_: True):
    """Each caller gets its own copy of the result, which it may change."""
    found = {}

    def call(*arguments, **options):
        if not applies(*arguments):
            return function(*arguments, **options)
        key = repr((arguments, options))
        if key not in found:
            found[key] = pickle.dumps(function(*arguments, **options))
        return pickle.loads(found[key])

    return call


def _is_ours(path):
    """No test changes these files."""
    return str(path).startswith((f"{ROOT}/src/", f"{ROOT}/workloads/"))


@contextlib.contextmanager
def remembering():
    parse_yaml = _remembered(yamlfile.parse_yaml, lambda text, path, *_: _is_ours(path))
    with (
        mock.patch.object(yamlfile, "parse_yaml", parse_yaml),
        mock.patch.object(pretrain, "ranked_layouts", _remembered(pretrain.ranked_layouts)),
        mock.patch.object(snapshot, "_content", _remembered(snapshot._content, _is_ours)),
        mock.patch.object(
            acceptance, "_guarded_key_like", functools.cache(acceptance._guarded_key_like)
        ),
    ):
        yield
