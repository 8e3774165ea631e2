"""Finding the baseline's references that a setup can be compared with, even in a large sweep."""

from collections.abc import Callable, Mapping, Sequence

from llmb_run.contract.errors import suggest
from llmb_run.contract.kinds.registry import core_default
from llmb_run.contract.model.recomputation import without_implied_count
from llmb_run.gate.baseline import Reference, comparable
from llmb_run.report.key import NODE_SHARE, ConfigurationKey, node_share
from llmb_run.report.model import Configuration, Identity, Params, Setup
from llmb_run.runs.batch import BatchJob

# A kind of fact and a name, such as ("params", "seq_len").
_Name = tuple[str, str]
_Facts = dict[_Name, object]
_Entries = list[tuple[Reference, _Facts]]
# The kinds of facts that must agree, the closest match first. Other variables, partitions and
# devices are what a comparison is for, so they match where no reference is closer.
_CLOSEST_FIRST = (
    ("params", "share", "env", "placement"),
    ("params", "share", "env"),
    ("params", "env"),
    ("params", "share"),
    ("params",),
)
# A baseline with more combinations of variables than this is a sweep. A run with yet another
# combination matches none of them.
_MAX_LOOSE_MATCHES = 8


def folded(identity: Identity) -> Identity:
    """Return an identity in lower case, since baselines are case-insensitive."""
    workload, model_size, dtype, scale = identity
    return workload.lower(), model_size.lower(), dtype.lower(), scale


class Matcher:
    """A baseline's references, indexed by what they ran."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self._references = references
        self._indexes: dict[tuple[tuple[str, ...], bool, str], _FactIndex] = {}

    def matching(self, setup: Setup, all_params: Params) -> list[Reference]:
        """Return the closest references that did the setup's work.

        `all_params` includes those that cannot change the speed, which a baseline may still name.
        """
        facts = _facts_of_setup(setup, all_params)
        for kinds in _CLOSEST_FIRST:
            index = self._index(kinds, setup.resources is None, setup.gpu_type)
            candidates = index.find(setup.identity, facts)
            if "env" not in kinds and len(candidates) > _MAX_LOOSE_MATCHES:
                return []
            found = [
                reference
                for reference in candidates
                if not differences_in_work(setup, reference, all_params)
            ]
            if found:
                return _best(found, lambda reference: _closeness(reference, setup))
        return []

    def planned_by(self, job: BatchJob) -> list[Reference]:
        """Return the references that a planned job would most likely have matched."""
        key = ConfigurationKey.of_plan(job)
        facts = _facts_of(key, job["overrides"])
        asked = {*job["overrides"], *job["env"]}
        for kinds in _CLOSEST_FIRST:
            found = self._index(kinds, False, "").find(key.identity, facts, is_partial=True)
            if "env" not in kinds and len(found) > _MAX_LOOSE_MATCHES:
                return []
            if found:
                return _best(found, lambda item: (-len(asked ^ {*item.overrides, *item.env}),))
        return []

    def _index(self, kinds: tuple[str, ...], is_unrecorded: bool, gpu_type: str) -> "_FactIndex":
        key = (kinds, is_unrecorded, gpu_type)
        if key not in self._indexes:
            index = self._indexes[key] = _FactIndex()
            for reference in self._references:
                facts = _required_facts(reference, is_unrecorded)
                if not reference.is_hand_written:
                    facts = {name: value for name, value in facts.items() if name[0] in kinds}
                # The share of each node may differ only if the device does.
                if "share" in kinds or _is_other_device(reference, gpu_type):
                    index.add(reference, facts)
        return self._indexes[key]


class _FactIndex:
    """References by the values of their facts. They may differ in which facts they give."""

    def __init__(self) -> None:
        # By identity and by one of the variables that they need, and then by their facts' names.
        self._entries: dict[tuple[Identity, _Name | None], dict[frozenset[_Name], _Entries]] = {}
        self._tables: dict[object, dict[tuple[str, ...], list[Reference]]] = {}

    def add(self, reference: Reference, facts: _Facts) -> None:
        variable = min(_variables(facts), default=None)
        by_names = self._entries.setdefault((folded(reference.identity), variable), {})
        by_names.setdefault(frozenset(facts), []).append((reference, facts))

    def find(self, identity: Identity, facts: _Facts, is_partial: bool = False) -> list[Reference]:
        """Return the references whose facts all agree. If `is_partial`, a missing fact agrees."""
        identity = folded(identity)
        by_names: dict[frozenset[_Name], _Entries] = {}
        for variable in (None, *_variables(facts)):
            by_names |= self._entries.get((identity, variable), {})
        found = []
        for given, entries in by_names.items():
            names = tuple(sorted(given.intersection(facts) if is_partial else given))
            key = (identity, given, names)
            if key not in self._tables:
                table = self._tables[key] = {}
                for reference, its_facts in entries:
                    table.setdefault(_values(its_facts, names), []).append(reference)
            found += self._tables[key].get(_values(facts, names), [])
        return found


def differences_in_work(setup: Setup, reference: Reference, all_params: Params) -> list[str]:
    """Return the differences that prevent comparing a setup with a reference of its identity."""
    now = _facts_of_setup(setup, all_params)
    before = _required_facts(reference, setup.resources is None)
    if not reference.is_hand_written:
        kinds = ["params"]
        if not _is_other_device(reference, setup.gpu_type):
            kinds.append("share")
        before = {name: value for name, value in before.items() if name[0] in kinds}
        # A parameter that the reference does not have is compared only if the user set it.
        defaults = {name: core_default(name) for name in setup.overrides if name not in NODE_SHARE}
        before = _named("params", without_implied_count(defaults | reference.params)) | before
    if isinstance(setup, Configuration):
        for field in ("stand_ins", "flops_convention"):
            if getattr(reference, field) is not None:
                before["result", field] = getattr(reference, field)
                now["result", field] = getattr(setup, field)

    differences = []
    for name in sorted(before):
        value = _value(now, name)
        if comparable(before[name]) != comparable(value):
            text = f"{name[1]}: {before[name]} -> {value}"
            if reference.is_hand_written and name not in now:
                hint = suggest(name[1], {known for _, known in now} - {name[1]})
                text = f"{name[1]}: {before[name]} -> unset.{hint}".removesuffix(".")
            differences.append(text)
    return differences


def is_same_request(setup: Setup, reference: Reference) -> bool:
    """Whether a setup that matches a reference also has its variables and placement."""

    def stated(side: Setup, kinds: Sequence[str]) -> dict[_Name, str]:
        facts = _facts_of(ConfigurationKey.of(side), {})
        return {name: comparable(value) for name, value in facts.items() if name[0] in kinds}

    if reference.is_hand_written:
        return True  # it only matches a setup that has everything it names
    kinds = ["env"] if None in (setup.resources, reference.resources) else ["env", "placement"]
    return stated(setup, kinds) == stated(reference.setup, kinds)


def _facts_of(key: ConfigurationKey, params: Params) -> _Facts:
    """Return a key's facts. Parameters are passed separately, since a key omits the defaults."""
    facts = _named("params", {**params, "proxy": key.proxy}) | _named("env", dict(key.env))
    for name, value in key.known_resources:
        kind = "share" if name.lower() in NODE_SHARE else "placement"
        # An sbatch flag has no value, but must not look absent.
        facts[kind, name.lower()] = True if kind == "placement" and value is None else value
    return facts


def _facts_of_setup(setup: Setup, all_params: Params) -> _Facts:
    facts = _facts_of(ConfigurationKey.of(setup), all_params | setup.params)
    return facts | {("device", "gpu_type"): setup.gpu_type}


def _required_facts(reference: Reference, is_unrecorded: bool) -> _Facts:
    """Return the facts that a setup must have to match a reference.

    If the setup's resources were not recorded, only those given with `--set` can be compared.
    """
    key = reference.key
    if is_unrecorded and key.resources is not None and not reference.is_hand_written:
        share = dict.fromkeys(NODE_SHARE) | dict(key.requested_share)
        key = key._replace(resources=frozenset(share.items()))
    facts = _facts_of(key, without_implied_count(reference.setup.params))
    if reference.is_hand_written and reference.gpu_type:
        facts["device", "gpu_type"] = reference.gpu_type
    return facts


def _named(kind: str, values: Mapping[str, object]) -> _Facts:
    return {(kind, name.lower()): value for name, value in values.items()}


def _variables(facts: _Facts) -> list[_Name]:
    return [name for name in facts if name[0] == "env"]


def _value(facts: _Facts, name: _Name) -> object:
    if name in facts:
        return facts[name]
    return core_default(name[1]) if name[0] == "params" else None


def _values(facts: _Facts, names: Sequence[_Name]) -> tuple[str, ...]:
    return tuple(comparable(_value(facts, name)) for name in names)


def _is_other_device(reference: Reference, gpu_type: str) -> bool:
    return reference.gpu_type != gpu_type.lower()


def _closeness(reference: Reference, setup: Setup) -> tuple[int, ...]:
    """Return a score that prefers the same device, then fewer unshared variables and resources."""
    is_same_device = reference.gpu_type in (None, setup.gpu_type.lower())
    unshared = len({*map(str.lower, reference.env)} ^ {*map(str.lower, setup.env)})
    if reference.resources is not None and setup.resources is not None:
        if not reference.is_hand_written:
            unshared += len(reference.resources.keys() ^ setup.resources.keys())
    elif not reference.is_hand_written:
        unshared += len(node_share(reference.overrides).keys() ^ node_share(setup.overrides).keys())
    return (1 if is_same_device else 0, -unshared)


def _best(
    references: Sequence[Reference], score: Callable[[Reference], tuple[int, ...]]
) -> list[Reference]:
    best = max(map(score, references))
    return [reference for reference in references if score(reference) == best]
