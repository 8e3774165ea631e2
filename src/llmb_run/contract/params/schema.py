"""The former path of `contract.param_schema`. Delete this once nothing imports it."""

from llmb_run.contract.param_schema import ParamSchema, core_default

__all__ = ["ParamSchema", "core_default"]
