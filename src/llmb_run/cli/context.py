"""The config and catalog behind a command, and shell completion from them."""

from collections.abc import Iterable

import typer

from llmb_run.cli.output import warn
from llmb_run.config.catalog import Catalog
from llmb_run.config.cluster import Cluster, find_config, read_cluster
from llmb_run.config.recipe import Offer
from llmb_run.contract.errors import LlmbError


def load_cluster() -> Cluster:
    return read_cluster(find_config(), warn)


def complete_workload(incomplete: str) -> list[str]:
    return _completed(incomplete, _offers(None))


def complete_size(context: typer.Context, incomplete: str) -> list[str]:
    offers = _offers(context.params.get("workload")).values()
    return _completed(incomplete, (offer.size for group in offers for offer in group))


def complete_dtype(context: typer.Context, incomplete: str) -> list[str]:
    size = context.params.get("model_size")
    offers = _offers(context.params.get("workload")).values()
    return _completed(
        incomplete, (o.dtype for group in offers for o in group if size in (None, o.size))
    )


def _offers(named: str | None) -> dict[str, list[Offer]]:
    """Quietly: a message here would land in the middle of the user's command line."""
    try:
        catalog = Catalog(read_cluster(find_config(), _ignore), _ignore)
        recipes = (
            [catalog.resolve(name)[0] for name in named.split(",")]
            if named
            else catalog.installed()
        )
        return {recipe.key: catalog.offers(recipe) for recipe in recipes}
    except LlmbError:
        return {}


def _ignore(message: str) -> None:
    pass


def _completed(incomplete: str, names: Iterable[str]) -> list[str]:
    done, comma, last = incomplete.rpartition(",")
    return [done + comma + name for name in dict.fromkeys(names) if name.startswith(last)]
