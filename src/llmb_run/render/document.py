"""What a feature has to show, in no particular format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from llmb_run.render.json_text import JsonLayout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone = Literal["pass", "fail", "inconclusive"]
Cell = str | float | None


@dataclass(frozen=True)
class Headline:
    """The conclusion, for the coloured box at the top of a page."""

    tone: Tone
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of text under a header."""

    title: str
    header: list[str]
    rows: list[list[str]]
    # Printed under the table.
    caption: str = ""
    # A command's main table needs no title on the terminal.
    is_main: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    # Returns False if there is nothing to draw, and the chart is then left out.
    draw: Callable[["Figure"], bool]


@dataclass(frozen=True)
class FactSheet:
    """Lists of names and values, each with a caption that may be empty."""

    title: str
    groups: list[tuple[str, dict[str, str]]]


PagePart = Table | Chart | FactSheet


@dataclass(frozen=True)
class Sheet:
    """The content of a CSV file. Any other column that a row has follows the fixed ones."""

    fixed_columns: Sequence[str]
    rows: list[dict[str, Cell]]


@dataclass(frozen=True)
class Case:
    """A JUnit test case. The message says why it did not pass."""

    kind: str
    name: str
    outcome: Tone
    message: str = ""
    output: str | None = None


@dataclass(frozen=True)
class Suite:
    name: str
    cases: list[Case]
    output: str | None


class Document:
    """A feature's result, split into the parts that the writers lay out.

    A feature overrides the parts that its formats need. A writer asks only for its own parts, so
    JSON costs no charts.
    """

    title = ""
    # Explains the symbols in the tables.
    legend = ""
    json_layout: JsonLayout = "indented"
    # Relative to the package. Another template extends render/base.html.j2.
    template = "render/page.html.j2"
    needs_matplotlib = False

    def data(self) -> object:
        """Return the value to write as JSON."""
        raise NotImplementedError

    def blocks(self) -> Sequence[Table | str]:
        """Return the tables and paragraphs of the text and Markdown formats."""
        raise NotImplementedError

    def notes(self) -> list[str]:
        """Return the sentences that go with the tables, the most serious first."""
        return []

    def headline(self) -> Headline:
        raise NotImplementedError

    def summary(self) -> str:
        """Return the line under a page's title, which says what the page covers."""
        raise NotImplementedError

    def sections(self) -> Sequence[PagePart]:
        """Return the tables and charts of the standard page."""
        return []

    def template_values(self) -> dict[str, object]:
        """Return the extra values that the document's own template needs."""
        return {}

    def sheet(self) -> Sheet:
        raise NotImplementedError

    def suite(self) -> Suite:
        raise NotImplementedError
