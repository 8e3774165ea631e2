"""Which runs had the same setup, and what tells two setups apart."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.schema import core_default
from llmb_run.report.model import Configuration, Params, Setup
from llmb_run.runs.run import Run

# The resources that say how much of each node a job gets. `--set` takes them too.
NODE_SHARE = ("cpus_per_node", "memory", "exclusive")

SomeSetup = TypeVar("SomeSetup", bound=Setup)


def by_setup(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs that did the same work with the same resources, together and in their order.

    A run whose record lacks its resources joins the runs that were asked for in the same words.
    """
    groups = []
    for same_work in grouped(runs, _work_key):
        groups += _by_resources(same_work)
    return groups


def setup_of(runs: Sequence[Run]) -> Setup:
    """The setup of one of the groups that `by_setup` gives."""
    record = runs[-1].record
    params = _speed_params(runs[-1])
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


def node_share(settings: Mapping[str, object]) -> Params:
    """Those of these overrides or resources that say how much of each node a job gets."""
    return {name: settings[name] for name in NODE_SHARE if name in settings}


def without_defaults(params: Params) -> Params:
    """Leave the core's defaults out, so that a run older than a parameter keeps its group."""
    kept = {name: value for name, value in params.items() if value != core_default(name)}
    if params.get("gradient_checkpointing"):
        kept.pop("recompute_layers", None)  # all of them, however many
    return kept


def with_qualifiers(setups: Sequence[SomeSetup]) -> list[SomeSetup]:
    """Give the setups that would have the same label the qualifiers that tell them apart."""
    qualified = list(setups)
    for positions in grouped(range(len(setups)), lambda position: setups[position].label):
        if len(positions) > 1:
            namesakes = [setups[position] for position in positions]
            for position, qualifiers in zip(positions, _differing(namesakes), strict=True):
                qualified[position] = replace(setups[position], qualifiers=qualifiers)
    return qualified


def _speed_params(run: Run) -> Params:
    """The parameters that can change the speed."""
    params = dict(run.record.params)
    for name in run.record.incidental_params:
        params.pop(name, None)
    return params


def _work_key(run: Run) -> Hashable:
    record = run.record
    params = sorted(without_defaults(_speed_params(run)).items())
    return (
        (record.workload, record.model_size, record.dtype, record.scale),
        (record.gpu_type, record.proxy),
        tuple(params) if run.native else repr(params),  # an outside recipe's may be lists
        frozenset(record.env.items()),
    )


def _by_resources(runs: Sequence[Run]) -> list[list[Run]]:
    def request(run: Run) -> str:
        return repr(node_share(run.record.overrides))

    # What each request is taken to have got, where its record does not say: the resources of the
    # first run with the fewest sbatch options.
    usual: dict[str, Params] = {}
    for run in runs:
        resources = run.record.resources
        if resources is not None:
            usual[request(run)] = min(usual.get(request(run), resources), resources, key=len)

    def key(run: Run) -> str:
        resources = run.record.resources
        if resources is None:
            resources = usual.get(request(run), node_share(run.record.overrides))
        return repr(sorted(resources.items()))

    return grouped(runs, key)


def _differing(setups: Sequence[Setup]) -> list[Params]:
    """For each setup, its values of whatever is not the same in all of them."""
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
    """Each kind of fact that can tell setups apart. None where it is not known of this one."""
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
