"""Following a page of docs/guides as its reader would.

In a guide's `console` blocks, a line that starts with `$ ` is a command. It must exit with 0, or
with the code in its comment, as in `# exits with 3`. The lines under it must be in its output, in
that order, and `...` marks where the page leaves some out. Figures, dates and ids may differ.
"""

import re
import subprocess
from dataclasses import dataclass

from support import ROOT
from support.install import BIN
from support.warm import WARM_COMMAND

GUIDES = ROOT / "docs/guides"

# What differs from run to run. A number is no part of a name such as n2 or n[1-6].
_VARYING = {
    "id": r"\d{8}-\d{6}-[0-9a-f]+",
    "time": r"\d{4}-\d\d-\d\dT[\d:]+",
    "largest_part": "(?:compute|communication)",
    "trend": "[▁-█·]+",
    "number": r"(?<![\w.\[])\d(?:[\d,.]*\d)?",
}
_ANY_VARYING = re.compile("|".join(f"(?P<{name}>{each})" for name, each in _VARYING.items()))


@dataclass(frozen=True)
class Step:
    command: str
    exit_code: int
    shown: list[str]


def steps_in(text):
    steps = []
    for block in re.findall(r"^```console\n(.*?)^```", text, re.S | re.M):
        assert block.startswith("$ "), f"no command leads this block:\n{block}"
        for part in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
            line, *shown = part.splitlines()
            command, _, comment = line.partition(" # ")
            code = re.search(r"exits with (\d+)", comment)
            shown = [line for line in shown if line.strip() not in ("", "...")]
            steps.append(Step(" ".join(command.split()), int(code[1]) if code else 0, shown))
    return steps


def first_missing(shown, output):
    """Return the first of the lines that the output lacks, or None. Wrapping does not count."""
    text = " ".join(output.split())
    position = 0
    for line in shown:
        found = re.compile(_pattern(line)).search(text, position)
        if not found:
            return line
        position = found.end()
    return None


def _pattern(line):
    line = " ".join(line.strip().removeprefix("...").removesuffix("...").split())
    pattern, position = "", 0
    for varying in _ANY_VARYING.finditer(line):
        pattern += re.escape(line[position : varying.start()]) + _VARYING[varying.lastgroup]
        position = varying.end()
    return pattern + re.escape(line[position:])


def follow(guide, site, start=None, stop=None, login=()):
    """Run the guide's commands with the site as ~/llmb, and return their outputs by command.

    `start` and `stop` are headings, between which to go. All that was printed is kept in
    ~/transcript.txt, from which the page can be brought up to date.
    """
    text = (GUIDES / guide).read_text()
    begin = text.index(f"\n## {start}\n") if start else 0
    end = text.index(f"\n## {stop}\n") if stop else len(text)
    steps = steps_in(text[begin:end])
    assert steps
    home = site.dir.parent
    assert site.dir == home / "llmb"
    env = site.env | WARM_COMMAND | {"HOME": str(home), "PATH": f"{BIN}:{site.env['PATH']}"}
    outputs, complaints = {}, []
    for step in steps:
        process = subprocess.run(
            [*login, "bash", "-c", step.command],
            cwd=site.dir,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        output = outputs[step.command] = process.stdout.replace(str(home), "~")
        with (home / "transcript.txt").open("a") as transcript:
            transcript.write(f"$ {step.command}  # exits with {process.returncode}\n{output}")
        if process.returncode != step.exit_code:
            complaints.append(f"`{step.command}` exited with {process.returncode}:\n{output}")
        elif line := first_missing(step.shown, output):
            complaints.append(f"`{step.command}` did not print\n{line}\nbut:\n{output}")
    assert not complaints, "\n".join(complaints)
    return outputs
