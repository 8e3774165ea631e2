"""Finding the references that a setup is to be held against, in a sweep of any size."""

from collections.abc import Callable, Mapping, Sequence

from llmb_run.contract.errors import suggest
from llmb_run.contract.kinds.schema import core_default
from llmb_run.gate.baseline import Reference, comparable
from llmb_run.report.model import Configuration, Identity, Params, Setup
from llmb_run.report.setups import NODE_SHARE, node_share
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
# A baseline with more settings of its variables than this is a sweep, of which a run with yet
# another setting is no part.
_MAX_LOOSE_MATCHES = 8


def folded(identity: Identity) -> Identity:
    """An identity in lower case, since a baseline's case does not matter."""
    workload, model_size, dtype, scale = identity
    return workload.lower(), model_size.lower(), dtype.lower(), scale


class Matcher:
    """A baseline's references, indexed by what they ran."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self._references = references
        self._indexes: dict[tuple[tuple[str, ...], bool, str], _FactIndex] = {}

    def matching(self, setup: Setup, all_params: Params) -> list[Reference]:
        """The closest references that did the setup's work.

        `all_params` includes those that cannot change the speed, which a person may have named.
        """
        facts = _facts_of(setup, all_params)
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
        """The references that a planned job would most likely have matched."""
        identity = (job["workload"], job["model_size"], job["dtype"], job["scale"])
        facts = {
            **_named("params", {**job["overrides"], "proxy": job["proxy"]}),
            **_named("share", node_share(job["overrides"])),
            **_named("env", job["env"]),
            **_named("placement", job["slurm_extras"]),
        }
        asked = {*job["overrides"], *job["env"]}
        for kinds in _CLOSEST_FIRST:
            found = self._index(kinds, False, "").find(identity, facts, is_partial=True)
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
                # Only another device excuses another share of each node.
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
        """Those whose facts are all among these. If these are partial, those they do not deny."""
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
    """What keeps a setup from being held against a reference of the same identity."""
    now = _facts_of(setup, all_params)
    before = _required_facts(reference, setup.resources is None)
    if not reference.is_hand_written:
        kinds = ["params"]
        if not _is_other_device(reference, setup.gpu_type):
            kinds.append("share")
        before = {name: value for name, value in before.items() if name[0] in kinds}
        # A parameter that a later release added is compared only if the user set it.
        for name in _named("params", setup.overrides):
            if name[1] not in (*NODE_SHARE, *_implied_params(reference)):
                before.setdefault(name, core_default(name[1]))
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
        facts = _facts_of(side, {})
        return {name: comparable(value) for name, value in facts.items() if name[0] in kinds}

    if reference.is_hand_written:
        return True  # it matches only what has all that it names
    kinds = ["env"] if None in (setup.resources, reference.resources) else ["env", "placement"]
    return stated(setup, kinds) == stated(reference.setup, kinds)


def _facts_of(setup: Setup, all_params: Params) -> _Facts:
    resources = node_share(setup.overrides) if setup.resources is None else setup.resources
    return {
        **_named("params", {**all_params, **setup.params, "proxy": setup.proxy}),
        **_resource_facts(resources),
        **_named("env", setup.env),
        ("device", "gpu_type"): setup.gpu_type,
    }


def _required_facts(reference: Reference, is_unrecorded: bool) -> _Facts:
    """A reference's facts, as far as they can be known of a setup.

    Of one whose resources are unrecorded, only what was given with `--set` is known.
    """
    setup = reference.setup
    params = {**setup.params, "proxy": setup.proxy}
    for name in _implied_params(reference):
        params.pop(name, None)
    resources = setup.resources
    if resources is None:
        resources = node_share(setup.overrides)
    elif is_unrecorded and not reference.is_hand_written:
        resources = dict.fromkeys(NODE_SHARE) | node_share(setup.overrides)
    facts = _named("params", params) | _resource_facts(resources) | _named("env", setup.env)
    if reference.is_hand_written and reference.gpu_type:
        facts["device", "gpu_type"] = reference.gpu_type
    return facts


def _implied_params(reference: Reference) -> tuple[str, ...]:
    """Checkpointing recomputes all the layers, which an older record does not count."""
    if comparable(reference.setup.params.get("gradient_checkpointing")) == comparable(True):
        return ("recompute_layers",)
    return ()


def _resource_facts(resources: Mapping[str, object]) -> _Facts:
    facts: _Facts = {}
    for name, value in resources.items():
        kind = "share" if name.lower() in NODE_SHARE else "placement"
        # An sbatch flag has no value, and must not read as absent.
        facts[kind, name.lower()] = True if kind == "placement" and value is None else value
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
    """Greater for the same device, and then for fewer variables and resources on one side only."""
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
