"""Asking the installer's questions on the terminal. Enter accepts the default in brackets."""

from collections.abc import Sequence

import typer

from llmb_run.cli.terminal.output import print_out, table
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import suggest
from llmb_run.contract.text import as_list


class TerminalPrompt:
    """The `Prompt` of `llmb-install`."""

    def choose(self, question: str, choices: Sequence[str], default: str | None) -> str:
        if choices:
            question = f"{question} ({', '.join(choices)})"
        while True:
            reply = str(typer.prompt(question, default)).strip()
            if reply in choices or not choices:
                return reply
            print_out(f"There is no '{reply}'.{suggest(reply, choices)}")

    def count(self, question: str, default: int | None) -> int:
        count = 0
        while count < 1:
            count = typer.prompt(question, default, type=int)
        return count

    def optional_text(self, question: str, hidden: bool = False) -> str | None:
        reply = str(typer.prompt(question, "", hide_input=hidden, show_default=False))
        return reply.strip() or None


def ask_workloads(recipes: Sequence[Recipe], installed: Sequence[str]) -> list[str]:
    """Show the workloads, and return the keys of those that the user chooses."""
    keys = {str(number): recipe.key for number, recipe in enumerate(recipes, 1)}
    rows = [
        [
            number,
            recipe.key,
            "yes" if recipe.key in installed else "",
            recipe.metadata.general.description or "",
        ]
        for number, recipe in zip(keys, recipes, strict=True)
    ]
    print_out(table(["", "WORKLOAD", "INSTALLED", ""], rows))
    while True:
        reply = typer.prompt(
            "Workloads to add (numbers or names, all, none)", "none" if installed else "all"
        )
        if reply == "all":
            return list(keys.values())
        if reply == "none":
            return []
        chosen = [keys.get(word, word) for word in as_list(reply.replace(" ", ","))]
        unknown = [name for name in chosen if name not in keys.values()]
        if not unknown:
            return chosen
        print_out(f"There is no '{unknown[0]}'.{suggest(unknown[0], keys.values())}")
