"""Adding workloads to a config that someone has edited."""

import os

import pytest

from llmb_run.config.cluster.edit import add_installed
from llmb_run.contract.errors import UserError

HEAD = """\
---
# my cluster in Zürich 🚀
gpu_type:    'h100'   # aligned
resources: &limits
      time_limit: 1:30:00
secrets: &unused
- A
environment: &unused {MASK: 010, ON: True, NONE: ~, EMPTY: , RATE: 1e3, DAY: 2026-01-01}
"""
TAIL = "\n# the queue\nslurm:\n   gpu_partition: gpu\n"
SETTINGS = """\
    config:
        a:
            environment: {MASK: 010, EMPTY: }
            resources:
                <<: *limits
"""
BLOCK = "workloads:\n  installed:\n    - a\n    - b\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("workloads:\n", BLOCK),
        ("workloads: null\n", BLOCK),
        ("workloads: {}\n", BLOCK),
        ("workloads:\n  installed: []\n", BLOCK),
        ("workloads:\n  installed: ~\n", BLOCK),
        ("workloads:\n  installed: a\n", BLOCK),
        ("workloads:\n  # none yet\n", BLOCK + "  # none yet\n"),
        ("workloads:\n  installed: ['a']\n", "workloads:\n  installed: ['a', b]\n"),
        ("workloads:\n  installed: [ a, ]\n", "workloads:\n  installed: [ a, b, ]\n"),
        ("workloads:\n  installed:\t[a]\t# tabs\n", "workloads:\n  installed:\t[a, b]\t# tabs\n"),
        ("workloads:\n  installed: &mine [a]\n", "workloads:\n  installed: &mine [a, b]\n"),
        ("workloads:\n  installed: &mine []\n", BLOCK.replace("installed:", "installed: &mine")),
        ("workloads: &mine\n", BLOCK.replace("workloads:", "workloads: &mine")),
        ("workloads:\n  installed: []  # no\n", BLOCK.replace("installed:", "installed:  # no")),
        ("workloads:\n  installed: a # one\n", BLOCK.replace("installed:", "installed: # one")),
        ("workloads:\n  installed: [ # no\n  ]\n", "workloads:\n  installed: [a, b # no\n  ]\n"),
        ("workloads:\n  installed: c, a\n", BLOCK.replace("- a", "- c\n    - a")),
        ("workloads:\n  installed: >-\n    a\n", BLOCK),
        ("workloads: {installed: a}\n", "workloads: {installed: [a, b]}\n"),
        ("workloads: {installed: []}\n", "workloads: {installed: [a, b]}\n"),
        ("workloads: {installed: }\n", "workloads: {installed:  [a, b]}\n"),
        ("workloads: {config: {A: }}\n", "workloads: {installed: [a, b], config: {A: }}\n"),
        ("workloads:\n  <<: {installed: [a]}\n", BLOCK + "  <<: {installed: [a]}\n"),
        (
            "'workloads':\n installed: &mine\n       -   a\n",
            "'workloads':\n installed: &mine\n       -   a\n       - b\n",
        ),
        (
            "workloads: {installed: [a], config: {a: {environment: {A: 010, B: ~, C: True}}}}\n",
            "workloads: {installed: [a, b], config: {a: {environment: {A: 010, B: ~, C: True}}}}\n",
        ),
        (
            'workloads:\n  installed:  # mine\n  - "a"  # first\n  # - off\n',
            'workloads:\n  installed:  # mine\n  - "a"  # first\n  - b\n  # - off\n',
        ),
        (
            f"workloads:\n    installed:\n        - a\n\n{SETTINGS}",
            f"workloads:\n    installed:\n        - a\n        - b\n\n{SETTINGS}",
        ),
        (
            f"workloads:\n{SETTINGS}",
            f"workloads:\n    installed:\n        - a\n        - b\n{SETTINGS}",
        ),
    ],
)
@pytest.mark.parametrize(
    ("bom", "encoding", "line_break"),
    [
        ("", "utf-8", "\n"),
        ("", "utf-8", "\r"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\n"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_only_the_list_changes(tmp_path, before, after, bom, encoding, line_break):
    def saved(entry):
        return (bom + HEAD + entry + TAIL).replace("\n", line_break).encode(encoding)

    path = tmp_path / "config.yaml"
    path.write_bytes(saved(before))
    add_installed(path, ["a", "b"])
    assert path.read_bytes() == saved(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"# Z\xfcrich\nworkloads:\n", b"# Z\xfcrich\n" + BLOCK.encode()),
        (b"x: 1\n...\n", b"x: 1\n" + BLOCK.encode() + b"...\n"),
        (b"x: |\n  text\n# end\n---\n", b"x: |\n  text\n" + BLOCK.encode() + b"# end\n---\n"),
        (b"  x: 1\n", b"  x: 1\n  workloads:\n    installed:\n        - a\n        - b\n"),
        (b'{"x": 1}', b'{workloads: {installed: [a, b]}, "x": 1}'),
        (b"x: {URL: http://h/?a=b}", b"x: {URL: http://h/?a=b}\n" + BLOCK.encode()),
    ],
)
def test_unusual_files_keep_their_bytes(tmp_path, before, after):
    path = tmp_path / "config.yaml"
    path.write_bytes(before)
    add_installed(path, ["a", "b"])
    assert path.read_bytes() == after


def test_comments_between_brackets_survive(tmp_path):
    path = tmp_path / "config.yaml"
    text = "workloads:\n  installed: [\n    a,  # one\n    b,  # two\n  ]  # three\n"
    path.write_text(text)
    add_installed(path, ["c"])
    assert path.read_text() == text.replace("b,", "b, c,")


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_linked_config_stays_linked_and_keeps_its_mode(tmp_path, mode):
    target = tmp_path / "shared.yaml"
    target.write_text(HEAD.rstrip())
    target.chmod(mode)
    link = tmp_path / "config.yaml"
    link.symlink_to(target)
    umask = os.umask(0o022)
    try:
        add_installed(link, ["a", "b"])
    finally:
        os.umask(umask)
    assert link.is_symlink()
    assert target.read_text() == HEAD + BLOCK
    assert target.stat().st_mode & 0o777 == mode
    assert sorted(tmp_path.iterdir()) == [link, target]


@pytest.mark.parametrize(
    "text",
    [
        "secrets: &names [a]\nworkloads:\n  installed: *names\n",
        "workloads:\n  installed: &names [a]\nsecrets: *names\n",
        "base: &base {installed: [a]}\nworkloads: *base\n",
    ],
)
def test_an_edit_that_would_change_more_is_refused(tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    with pytest.raises(UserError, match=r"add b to workloads\.installed by hand"):
        add_installed(path, ["a", "b"])
    assert path.read_text() == text
