"""The config and catalog behind a command, and shell completion from them."""

from collections.abc import Iterable

import typer

from llmb_run.cli.output import warn
from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster, find_config, read_cluster
from llmb_run.config.recipe import SupportedScales
from llmb_run.contract.errors import LlmbError


def load_cluster() -> Cluster:
    return read_cluster(find_config(), warn)


def complete_workload(incomplete: str) -> list[str]:
    return _completed(incomplete, _supported_scales(None))


def complete_size(context: typer.Context, incomplete: str) -> list[str]:
    supported_scales = _supported_scales(context.params.get("workload")).values()
    return _completed(
        incomplete, (supported.size for group in supported_scales for supported in group)
    )


def complete_dtype(context: typer.Context, incomplete: str) -> list[str]:
    size = context.params.get("model_size")
    supported_scales = _supported_scales(context.params.get("workload")).values()
    return _completed(
        incomplete, (o.dtype for group in supported_scales for o in group if size in (None, o.size))
    )


def _supported_scales(named: str | None) -> dict[str, list[SupportedScales]]:
    """Quietly: a message here would land in the middle of the user's command line."""
    try:
        catalog = Catalog(read_cluster(find_config(), _ignore), _ignore)
        recipes = (
            [catalog.resolve(name)[0] for name in named.split(",")]
            if named
            else catalog.installed()
        )
        return {recipe.key: catalog.supported_scales(recipe) for recipe in recipes}
    except LlmbError:
        return {}


def _ignore(message: str) -> None:
    pass


def _completed(incomplete: str, names: Iterable[str]) -> list[str]:
    done, comma, last = incomplete.rpartition(",")
    return [done + comma + name for name in dict.fromkeys(names) if name.startswith(last)]
