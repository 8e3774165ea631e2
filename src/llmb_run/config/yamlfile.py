"""The former path of `llmb_run.yamlfile`. Delete this once nothing imports it."""

from llmb_run.contract.sections import Items, Section
from llmb_run.contract.text import read_text
from llmb_run.yamlfile import read_yaml

__all__ = ["Items", "Section", "read_text", "read_yaml"]
