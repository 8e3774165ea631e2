"""What a feature has to show, in no particular format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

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


class Document(ABC):
    """A feature's result, split into the parts that the writers lay out.

    Any document can be written as text, Markdown or JSON. For another format it also extends that
    format's class below. A writer asks only for its own parts, so JSON costs no charts.
    """

    title = ""
    # Explains the symbols in the tables.
    legend = ""
    json_layout: JsonLayout = "indented"

    @abstractmethod
    def data(self) -> object:
        """Return the value to write as JSON."""

    @abstractmethod
    def blocks(self) -> Sequence[Table | str]:
        """Return the tables and paragraphs of the text and Markdown formats."""

    def notes(self) -> list[str]:
        """Return the sentences that go with the tables, the most serious first."""
        return []


class HtmlDocument(Document):
    """A document with a page. Its template extends render/base.html.j2."""

    # Relative to the package.
    template: ClassVar[str]
    needs_matplotlib = False

    @abstractmethod
    def headline(self) -> Headline:
        """Return the conclusion at the top of the page."""

    def template_values(self) -> dict[str, object]:
        """Return the extra values that the template needs."""
        return {}


class StandardPage(HtmlDocument):
    """A document whose page is a list of tables and charts."""

    template = "render/page.html.j2"

    @abstractmethod
    def summary(self) -> str:
        """Return the line under the title, which says what the page covers."""

    @abstractmethod
    def sections(self) -> Sequence[PagePart]:
        """Return the tables and charts."""


class CsvDocument(Document):
    @abstractmethod
    def sheet(self) -> Sheet:
        """Return the rows of the CSV file."""


class JunitDocument(Document):
    @abstractmethod
    def suite(self) -> Suite:
        """Return the test cases of the JUnit file."""
