"""The smallest scale at which a native job is valid and fits its devices' memory."""

from collections.abc import Callable

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.records.spec import JobSpec

_MAX_SCALE = 4096


def possible_scales(cluster: Cluster) -> list[int]:
    """Return the scales that take part of one node or several whole ones, smallest first."""
    per_node = node_size.for_native_jobs(cluster)
    if per_node is None:
        return list(range(1, _MAX_SCALE + 1))
    largest = per_node if cluster.config.traits.single_machine else _MAX_SCALE
    return [*range(1, per_node), *range(per_node, largest + 1, per_node)]


def first_scale_that_fits(
    schema: ParamSchema, scales: list[int], spec_at: Callable[[int], JobSpec]
) -> int | None:
    """Return the first of these scales at which the job is valid and fits, or None."""

    def is_valid(spec: JobSpec) -> bool:
        return all(problem.forceable for problem in schema.kind.problems(spec))

    if not scales:
        return None
    first = spec_at(scales[0])
    if is_valid(first) and schema.kind.fits(first):
        return first.scale
    # Each scale may cost a search for a layout, so see if more devices help at all.
    largest = spec_at(scales[-1])
    if is_valid(largest) and not schema.kind.fits(largest):
        return None
    fewest = schema.kind.fewest_devices(first)
    for scale in scales[1:]:
        if scale >= fewest and is_valid(spec := spec_at(scale)) and schema.kind.fits(spec):
            return scale
    return None
