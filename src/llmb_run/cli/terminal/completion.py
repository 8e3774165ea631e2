"""Shell completion of workloads, sizes and dtypes."""

from collections.abc import Iterable

import typer

from llmb_run.config.cluster.model import find_config, read_cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.config.workload.recipe import SupportedScales
from llmb_run.contract.errors import LlmbError, ignore


def complete_workload(incomplete: str) -> list[str]:
    """Offer the installed workloads."""
    return _completed(incomplete, _supported_by_workload(None))


def complete_size(context: typer.Context, incomplete: str) -> list[str]:
    """Offer the sizes of the workloads typed so far."""
    return _completed(incomplete, (item.size for item in _supported(context)))


def complete_dtype(context: typer.Context, incomplete: str) -> list[str]:
    """Offer the dtypes of the workloads and the size typed so far."""
    size = context.params.get("model_size")
    dtypes = (item.dtype for item in _supported(context) if size in (None, item.size))
    return _completed(incomplete, dtypes)


def _supported(context: typer.Context) -> list[SupportedScales]:
    by_workload = _supported_by_workload(context.params.get("workload"))
    return [item for items in by_workload.values() for item in items]


def _supported_by_workload(names: str | None) -> dict[str, list[SupportedScales]]:
    # No warning or error is shown: it would appear in the middle of the user's command line.
    try:
        catalog = Catalog(read_cluster(find_config(), ignore), ignore)
        if names:
            recipes = [catalog.resolve(name)[0] for name in names.split(",")]
        else:
            recipes = catalog.installed()
        return {recipe.key: catalog.supported_scales(recipe) for recipe in recipes}
    except LlmbError:
        return {}


def _completed(incomplete: str, names: Iterable[str]) -> list[str]:
    """Complete the last name in a comma-separated list."""
    done, comma, last = incomplete.rpartition(",")
    return [done + comma + name for name in dict.fromkeys(names) if name.startswith(last)]
