"""Grouping runs by setup, and labelling similar setups so that they can be told apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.registry import core_default
from llmb_run.report.key import NODE_SHARE, ConfigurationKey, group_by_setup
from llmb_run.report.model import Configuration, Params, Setup
from llmb_run.runs.run import Run

SomeSetup = TypeVar("SomeSetup", bound=Setup)


def by_setup(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that did the same work with the same resources, keeping their order."""
    return list(group_by_setup(runs, ConfigurationKey.of_run).values())


def setup_of(runs: Sequence[Run]) -> Setup:
    """Return the setup of one of the groups from `by_setup`."""
    record = runs[-1].record
    params = dict(record.params)
    for name in record.incidental_params:
        params.pop(name, None)
    recorded = (run.record.resources for run in reversed(runs) if run.record.resources is not None)
    return Setup(
        workload=record.workload,
        model_size=record.model_size,
        dtype=record.dtype,
        scale=record.scale,
        gpu_type=record.gpu_type,
        proxy=record.proxy,
        env=record.env,
        params=params,
        resources=next(recorded, None),
        overrides={
            name: value
            for name, value in record.overrides.items()
            if name in params or name in NODE_SHARE
        },
    )


def with_qualifiers(setups: Sequence[SomeSetup]) -> list[SomeSetup]:
    """Add qualifiers to the setups that would otherwise have the same label."""
    qualified = list(setups)
    for positions in grouped(range(len(setups)), lambda position: setups[position].label):
        if len(positions) > 1:
            similar = [setups[position] for position in positions]
            for position, qualifiers in zip(positions, _differing(similar), strict=True):
                qualified[position] = replace(setups[position], qualifiers=qualifiers)
    return qualified


def _differing(setups: Sequence[Setup]) -> list[Params]:
    """Return each setup's values for the settings that differ among them."""
    differing: list[Params] = [{} for _ in setups]
    for aspect in zip(*map(_aspects, setups), strict=True):
        known = [facts for facts in aspect if facts is not None]
        for name in dict.fromkeys(name for facts in known for name in facts):
            default = core_default(name)
            if len({repr(facts.get(name, default)) for facts in known}) == 1:
                continue
            for qualifiers, facts in zip(differing, aspect, strict=True):
                if facts is not None and name in facts:
                    qualifiers[name] = _shown(name, facts[name])
    return differing


def _aspects(setup: Setup) -> list[Params | None]:
    """Return each kind of setting that can distinguish setups, or None where it is unknown."""
    of_result: Params | None = None
    if isinstance(setup, Configuration):
        of_result = {"flops_convention": setup.flops_convention}
        if setup.stand_ins:
            of_result["stand_ins"] = ",".join(setup.stand_ins)
    device: Params = {"gpu_type": setup.gpu_type, "proxy": setup.proxy}
    return [device, setup.params, setup.resources, of_result]


def _shown(name: str, value: object) -> object:
    if value is not None:
        return value
    return "all" if name == "cpus_per_node" else "none"
