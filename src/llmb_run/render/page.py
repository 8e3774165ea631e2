"""The HTML writer. A page is one file, which needs no network and runs no script."""

import importlib.util
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.render.document import Chart, Document
from llmb_run.render.figures import number


def as_html(document: Document) -> str:
    import jinja2  # slow to import

    if document.needs_matplotlib and not importlib.util.find_spec("matplotlib"):
        raise UserError("The HTML report needs matplotlib. Install llmb-run's `report` extra.")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": number, "svg": _svg}
    template = environment.get_template(document.template)
    return template.render(document=document, **document.template_values())


def _svg(chart: Chart) -> str | None:
    from llmb_run.render.charts import as_svg  # matplotlib is optional

    return as_svg(chart)
