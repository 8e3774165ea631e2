"""The one key that says whether two runs are the same configuration.

What counts as the same depends on the question, so a key has a projection for each: a key of the
same type, with the parts that do not matter left empty.
"""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from llmb_run.contract.estimate.layout_search import FITTED_PARAMS
from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.registry import core_default
from llmb_run.contract.model.recomputation import without_implied_count
from llmb_run.contract.records.result import Result
from llmb_run.report.model import Configuration, Identity, Params, RunRequest, Setup
from llmb_run.runs.batch import BatchJob
from llmb_run.runs.run import Run

# The resources that say how much of each node a job gets. `--set` takes them too.
NODE_SHARE = ("cpus_per_node", "memory", "exclusive")
# The resources that follow from the size of a job. All others are the scheduler's options.
_SIZE = ("nodes", *NODE_SHARE)

# Names, each with its value as text. A flag has the value None.
Settings = frozenset[tuple[str, str | None]]
T = TypeVar("T")
SomeSetup = TypeVar("SomeSetup", bound=Setup)


class ConfigurationKey(NamedTuple):
    """Everything that can distinguish one configuration from another."""

    identity: Identity
    proxy: bool = False
    gpu_type: str | None = None
    # The parameters that can change the speed, apart from those at their core default.
    params: Settings = frozenset()
    # What was given with --set and --env.
    overrides: Settings = frozenset()
    env: Settings = frozenset()
    # None if they were not recorded.
    resources: Settings | None = frozenset()
    # The FLOPs convention and the stand-ins, which only a valid result shows.
    result_kind: Settings = frozenset()

    @classmethod
    def of(cls, request: RunRequest) -> "ConfigurationKey":
        """Return the key of a request, a setup or a configuration."""
        resources = None if request.resources is None else as_settings(request.resources)
        overrides, env = as_settings(request.overrides), as_settings(request.env)
        key = cls(request.identity, overrides=overrides, env=env, resources=resources)
        if isinstance(request, Setup):
            params = _changed_params(request.params)
            key = key._replace(proxy=request.proxy, gpu_type=request.gpu_type, params=params)
        if isinstance(request, Configuration):
            key = key._replace(result_kind=as_settings(result_kind(request)))
        return key

    @classmethod
    def of_run(cls, run: Run) -> "ConfigurationKey":
        """Return the key of a run's record."""
        record = run.record
        return cls(
            run.identity,
            record.proxy,
            record.gpu_type,
            _changed_params(record.params, ignored=record.incidental_params),
            as_settings(record.overrides),
            as_settings(record.env),
            None if record.resources is None else as_settings(record.resources),
        )

    @classmethod
    def of_plan(cls, job: BatchJob) -> "ConfigurationKey":
        """Return the key of a planned job, of which only the request is known."""
        return cls(
            (job["workload"], job["model_size"], job["dtype"], job["scale"]),
            job["proxy"],
            overrides=as_settings(job["overrides"]),
            env=as_settings(job["env"]),
            resources=as_settings({**node_share(job["overrides"]), **job["slurm_extras"]}),
        )

    @property
    def family(self) -> "ConfigurationKey":
        """The same workload, size, dtype, scale and device. A line of `history` keeps these."""
        return ConfigurationKey(self.identity, self.proxy, self.gpu_type)

    @property
    def work(self) -> "ConfigurationKey":
        """The same parameters and variables too, however they were requested."""
        return self.family._replace(params=self.params, env=self.env)

    @property
    def setup(self) -> "ConfigurationKey":
        """The same work with the same resources. A report averages such runs."""
        return self.work._replace(resources=self.known_resources)

    @property
    def request(self) -> "ConfigurationKey":
        """The same --set and --env, whatever the defaults made of them."""
        return ConfigurationKey(self.identity, self.proxy, overrides=self.overrides, env=self.env)

    @property
    def placed_request(self) -> "ConfigurationKey":
        """The same request with the same scheduler options. It names a series in Prometheus."""
        options = frozenset(item for item in self.known_resources if item[0] not in _SIZE)
        return self.request._replace(resources=options)

    def at_any_scale(self, qualifiers: Collection[str]) -> "ConfigurationKey":
        """Return what a configuration has in common with itself at other scales.

        Fitted parameters such as grad_accum may differ. So may the job's share of its nodes,
        unless it is among the `qualifiers` that distinguish the configuration at its own scale.
        """
        settings = {name: value for name, value in self.params if name not in FITTED_PARAMS}
        for name, value in self.resources or ():
            if name not in _SIZE or name in qualifiers:
                settings[name] = value
        return self.work._replace(
            identity=(*self.identity[:3], 0),
            params=as_settings(settings | dict(self.overrides)),
            result_kind=self.result_kind,
        )

    @property
    def requested_share(self) -> Settings:
        """The share of each node that was requested with --set."""
        return frozenset(item for item in self.overrides if item[0] in NODE_SHARE)

    @property
    def known_resources(self) -> Settings:
        """The recorded resources, or else the requested ones."""
        return self.requested_share if self.resources is None else self.resources

    def as_flags(self) -> str:
        """Return the overrides, variables and resources as quoted words of a command line."""
        words = [f"{name}={value}" for name, value in (*sorted(self.overrides), *sorted(self.env))]
        for name, value in sorted(self.known_resources):
            words.append(f"--{name}" if value is None else f"--{name}={value}")
        if self.proxy:
            words.append("--proxy")
        return shlex.join(words)

    def distance(self, other: "ConfigurationKey") -> int:
        """Return how many parameters, variables, resources and result settings differ."""
        differing = (
            self.params ^ other.params,
            self.env ^ other.env,
            self.known_resources ^ other.known_resources,
            self.result_kind ^ other.result_kind,
        )
        return sum(len(dict(settings)) for settings in differing)


def group_by_setup(
    items: Sequence[T], key_of: Callable[[T], ConfigurationKey]
) -> dict[ConfigurationKey, list[T]]:
    """Group items by the `setup` projection of their keys, keeping their order.

    An item with no recorded resources joins those that requested the same work and share of each
    node. If these differ, it joins the first with the fewest scheduler options.
    """
    distinct: dict[ConfigurationKey, ConfigurationKey] = {}
    # Equal keys share one object, since there may be tens of thousands of items.
    keys = [distinct.setdefault(key, key) for key in map(key_of, items)]
    setups = {}
    for same_work in grouped(distinct, lambda key: key.work):
        usual: dict[Settings, Settings] = {}
        for key in same_work:
            if key.resources is not None:
                known = usual.get(key.requested_share, key.resources)
                usual[key.requested_share] = min(known, key.resources, key=len)
        for key in same_work:
            resources = usual.get(key.requested_share) if key.resources is None else key.resources
            setups[key] = key._replace(resources=resources).setup
    groups: dict[ConfigurationKey, list[T]] = {setup: [] for setup in setups.values()}
    for item, key in zip(items, keys, strict=True):
        groups[setups[key]].append(item)
    return groups


def result_kind(result: Result | Configuration) -> dict[str, str]:
    """Return the settings that results must share to be averaged."""
    return {
        "flops_convention": result.flops_convention or "none",
        "stand_ins": ",".join(result.stand_ins) or "none",
    }


def node_share(settings: Mapping[str, object]) -> Params:
    """Return the overrides or resources that say how much of each node a job gets."""
    return {name: settings[name] for name in NODE_SHARE if name in settings}


def as_settings(values: Mapping[str, object]) -> Settings:
    return frozenset(
        (name, None if value is None else str(value)) for name, value in values.items()
    )


def _changed_params(params: Params, ignored: Collection[str] = ()) -> Settings:
    """Leave out the core defaults, so that adding a parameter does not split a configuration."""
    changed: Params = {}
    for name, value in without_implied_count(params).items():
        if name not in ignored and value != core_default(name):
            # 1 and 1.0 are the same value.
            changed[name] = int(value) if isinstance(value, float) and value.is_integer() else value
    return as_settings(changed)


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
