"""Secrets inside a running job: getting secret parameters back, and keeping them out of the log."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TextIO

from llmb_run.contract.records.events import ECHO_PREFIX
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import param_variable, scrubbed, secret_values


def with_secret_params(spec: JobSpec) -> JobSpec:
    """The spec with the real value of each parameter that is masked in spec.json."""
    secret_params = {
        name: os.environ[param_variable(name)]
        for name in spec.params
        if param_variable(name) in spec.secrets
    }
    return replace(spec, params=spec.params | secret_params)


def hide_secrets_in_output(spec: JobSpec) -> None:
    """Mask the job's secrets in what this process prints from now on, tracebacks included.

    The job's log filter does not see a rank that is started by hand, or on a node with no Python
    outside its container.
    """
    if values := secret_values(os.environ, spec.secrets):
        sys.stdout = _ScrubbingStream(sys.stdout, values)
        sys.stderr = _ScrubbingStream(sys.stderr, values)


class _ScrubbingStream:
    def __init__(self, stream: TextIO, values: Sequence[str]) -> None:
        self._stream = stream
        self._values = values

    def write(self, text: str) -> int:
        # An echoed event is a record, whose numbers must stay. Its text is masked already.
        is_event = text.lstrip().startswith(ECHO_PREFIX)
        self._stream.write(text if is_event else scrubbed(text, self._values))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
