"""Function-calling data, and the evaluation of calls."""

import itertools
import json

import pytest

from llmb_run.contract.dataset.layouts import read_conversation
from llmb_run.train.finetune.encoding import render
from llmb_run.train.rows import BadRow
from support.ranks import load_module

pytestmark = pytest.mark.train

generate, conversation = (
    load_module("finetune_granite", name) for name in ("generate", "conversation")
)
TOOL = {"name": "note", "parameters": {"type": "object"}}
CALL = {"name": "note", "arguments": {"text": "it's\nlate"}}


def messages_of(fields):
    spelt = conversation.to_granite_format(read_conversation(fields))
    return [{"role": turn.role, "content": turn.content} for turn in spelt.turns]


def turns(fields):
    return [
        (message["role"], conversation.calls_in(message["content"]) or message["content"])
        for message in messages_of(fields)[2:]
    ]


def test_the_generator_is_seeded_and_varied():
    made = list(itertools.islice(generate.conversations(1), 300))
    assert made == list(itertools.islice(generate.conversations(1), 300))
    assert made[0] != next(generate.conversations(2))
    calls = [conversation.calls_in(messages[3]["content"]) or [] for messages in made]
    assert {len(its_calls) for its_calls in calls} == {0, 1, 2}
    assert len({call["name"] for its_calls in calls for call in its_calls}) == 16
    assert any(message["role"] == "tool_response" for messages in made for message in messages)
    for messages, its_calls in zip(made, calls, strict=True):
        offered = {
            tool["name"]: tool["parameters"]["properties"]
            for tool in json.loads(messages[1]["content"])
        }
        assert all(offered[call["name"]].keys() == call["arguments"].keys() for call in its_calls)


@pytest.mark.slow
def test_our_text_is_what_granites_template_makes_of_tools(tokenizers):
    tokenizer = tokenizers["granite"]
    user = {"role": "user", "content": "Note it."}
    row = {
        "tools": [TOOL],
        "messages": [
            user,
            {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        ],
    }
    messages = messages_of(row)
    text = render(tokenizer, messages)
    assert text == tokenizer.apply_chat_template(
        [messages[0], *messages[2:]], tools=[TOOL], tokenize=False
    )
    assert f"<|tool_call|>{json.dumps([CALL])}<|end_of_text|>" in text and "Date" not in text


def test_glaive():
    system = (
        f"SYSTEM: You have these functions -\n{json.dumps(TOOL, indent=4)}\n\n{json.dumps(TOOL)}\n"
    )
    chat = (
        "USER: Note it.\n\n\nASSISTANT: One moment. <|endoftext|>\n\nASSISTANT: <functioncall> "
        """{"name": "note", "arguments": '{"text": "it's\nlate"}'} <|endoftext|>\n\n\n"""
        'FUNCTION RESPONSE:  {"ok": true}\n\nASSISTANT: Done. <|endoftext|>\n'
    )
    row = {"system": system, "chat": chat}
    assert json.loads(messages_of(row)[1]["content"]) == [TOOL, TOOL]
    assert turns(row) == [
        ("user", "Note it."),
        ("assistant", "One moment."),
        ("assistant", [CALL]),
        ("tool_response", '{"ok": true}'),
        ("assistant", "Done."),
    ]
    with pytest.raises(BadRow):
        turns(row | {"chat": chat.replace('late"}', "late")})


def test_hermes():
    system = (
        "Functions are within <tools></tools> tags. Call as <tool_call>\n{'name': "
        "<function-name>}\n</tool_call>"
    )
    dialogue = [
        ("system", system),
        ("human", "Twice."),
        (
            "gpt",
            f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n<tool_call>\n{CALL!r}\n</tool_call>",
        ),
        ("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"),
    ]
    row = {
        "tools": json.dumps([TOOL]),
        "conversations": [{"from": who, "value": text} for who, text in dialogue],
    }
    assert turns(row) == [
        ("user", "Twice."),
        ("assistant", [CALL, CALL]),
        ("tool_response", "1"),
        ("tool_response", "2"),
    ]
    assert "function-name" not in json.dumps(messages_of(row))


def test_the_system_prompt_and_what_is_said_before_a_call_are_kept():
    reply = {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]}
    row = {"system": "Be brief.", "tools": [TOOL]}
    row["conversations"] = [{"from": "human", "value": "Note it."}, reply]
    system, *_, call = messages_of(row)
    assert system["content"].startswith("Be brief.\n")
    assert call["content"] == f"One moment.<|tool_call|>{json.dumps([CALL])}"


@pytest.mark.slow
def test_a_saved_data_set_trains(task, tmp_path):
    from datasets import load_from_disk

    generate.save(tmp_path / "granite", 25, "ibm-granite/granite-3.3-2b-instruct", 512, 0)
    saved = load_from_disk(tmp_path / "granite")
    assert len(saved) == 25 and all(row["labels"][-2:] == [0, -100] for row in saved)
    base = task("finetune_granite")
    base.build()
    generate.save(tmp_path / "bytes", 6, str(base.session.run_dir / "random_base"), 2048, 0)
    assert (
        task("finetune_granite", processed_dataset_path=tmp_path / "bytes", max_steps=2).run() == 0
    )


@pytest.mark.slow
def test_the_scores(task, monkeypatch):
    ours = task("finetune_granite", eval_examples=2, max_steps=1)
    assert ours.run() == 0
    scores = json.loads((ours.session.run_dir / "result.json").read_text())["evaluation"]
    assert scores == {
        f"{name}_calls{when}": 0 for name in ("well_formed", "exact") for when in ("", "_before")
    }

    other = {"name": "note", "arguments": {}}
    row = {
        "messages": [{"role": "user", "content": "Go."}, conversation.call_message([CALL, other])]
    }
    answers = [
        conversation.call_message(calls)["content"] for calls in ([other, CALL], [other])
    ] + [
        "<|tool_call|>[{",
        "No.",
    ]
    monkeypatch.setitem(ours.evaluate.__globals__, "continuations", lambda *arguments: answers)
    assert ours.evaluate(None, [row] * 4) == {"well_formed_calls": 0.5, "exact_calls": 0.25}
