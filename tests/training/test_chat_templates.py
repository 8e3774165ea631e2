"""Conversations rendered by chat templates, and which parts of them are supervised.

The templates are made up, each with the habits of a real family's. Their `generation` blocks are
read only by transformers, whose assistant mask is the expected value.
"""

import itertools
import json

import pytest

from llmb_run.contract.dataset.layouts import read_conversation
from llmb_run.contract.errors import UserError
from llmb_run.train.finetune.encoding import (
    encode_chat,
    encode_conversation,
    from_columns,
)
from llmb_run.train.finetune.random_model import byte_tokenizer, write_random_model
from llmb_run.train.rows import BadRow, read_rows
from support.install import events

pytestmark = pytest.mark.train

# As Qwen3's: only the replies after the last question show their reasoning.
THINKING = """
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.question = last.question + 1 %}{% endfor %}
{%- if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}{{ '<|' + m.role + '|>\\n' }}
{%- if m.role == 'user' %}{% set last.question = last.question - 1 %}{% endif %}
{%- if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}
{%- generation %}
{%- if not last.question %}<think>
{{- m.reasoning_content or (parts[0][7:] if parts[1:] else '') }}</think>{% endif %}
{{- parts[-1] | trim }}
{%- for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>
{%- endgeneration %}
{%- else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Like Phi-3's: one EOS, at the end. It supports no tools, and here no system prompt.
ONE_EOS = """
{%- for m in messages %}
{%- if m.role == 'user' %}{{ '<|user|>\\n' + m.content + '<|end|>\\n' }}
{%- elif m.role == 'assistant' %}{{ '<|assistant|>\\n' }}
{%- generation %}{{ m.content }}<|end|>{% endgeneration %}
{%- if loop.last and not add_generation_prompt %}
{%- generation %}{{ '\\n' + eos_token }}{% endgeneration %}
{%- else %}{{ '\\n' }}{% endif %}
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}
{%- elif messages[-1].role != 'assistant' %}{{ eos_token }}{% endif %}"""
# Like Mistral's: no generation prompt, and the tools come before the last question.
MOVING_TOOLS = """
{%- set questions = messages | selectattr('role', 'eq', 'user') | list %}
{%- for m in messages %}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}
{%- if m.tool_calls %}[CALLS]{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}
{%- endgeneration %}
{%- else %}{% if tools and m is sameas questions[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}
{{- '[' + m.role + ']' + m.content + '[/' + m.role + ']' }}{% endif %}{% endfor %}"""


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("tide", "port")]
RESULT = {"role": "tool", "content": "06:10"}
CHATS = [
    [user("2 × 9?"), reply("18")],
    [user("18"), reply("18"), user("<|assistant|>\n18"), reply("18"), user("Thanks")],
    [user("a"), reply("<think>hm</think>b"), user("c"), reply("<think>so</think>d"), reply("e")],
]
CALLS = [
    *(user("When?"), reply("", tool_calls=[call(port="Oban"), call(day=2)]), RESULT, RESULT),
    *(reply("At six."), user("And now?"), reply("Wait.", tool_calls=[call()])),
]


@pytest.fixture(scope="module")
def with_template():
    tokenizer = byte_tokenizer()

    def give(template):
        tokenizer.chat_template = template
        return tokenizer

    return give


def learnt(tokenizer, example):
    runs = itertools.groupby(zip(example.tokens, example.supervised, strict=True), lambda t: t[1])
    return [tokenizer.decode([token for token, _ in run]) for is_learnt, run in runs if is_learnt]


def encoded(tokenizer, **row):
    return encode_conversation(tokenizer, read_conversation(row))


@pytest.mark.parametrize(
    ("template", "chats"),
    [(THINKING, [*CHATS, CALLS]), (ONE_EOS, CHATS), (MOVING_TOOLS, [*CHATS, CALLS])],
    ids=["thinking", "one-eos", "moving-tools"],
)
def test_the_masks_are_transformers_where_earlier_turns_are_rewritten(
    with_template, template, chats
):
    tokenizer = with_template(template)
    for messages in chats:
        tools = TOOLS if messages is CALLS else None
        expected = tokenizer.apply_chat_template(
            messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
        )
        example = encoded(tokenizer, messages=messages, tools=tools)
        assert example.tokens == expected["input_ids"]
        assert example.supervised == expected["assistant_masks"]


def test_reasoning_is_learnt_or_its_loss_is_named(with_template):
    tokenizer = with_template(THINKING)
    for first in (reply("b", thinking="hm"), reply("<think>hm</think>b")):
        example = encoded(tokenizer, messages=[user("a"), first])
        assert learnt(tokenizer, example) == ["<think>hm</think>b<|end|>"] and not example.warnings
        example = encoded(tokenizer, messages=[user("a"), first, user("c"), reply("d")])
        assert learnt(tokenizer, example) == ["b<|end|>", "<think></think>d<|end|>"]
        assert "drops the reasoning" in example.warnings[0]
    example = encoded(with_template(ONE_EOS), messages=[user("a"), reply("b", thinking="hm")])
    assert learnt(tokenizer, example) == ["<think>\nhm\n</think>\n\nb<|end|>\n</s>"]


def test_a_rows_template_variables(with_template):
    tokenizer = with_template(THINKING)
    example = encoded(
        tokenizer,
        prompt=[user("a"), reply("b"), user("c")],
        completion=[reply("d")],
        chat_template_kwargs={"enable_thinking": False, "add_generation_prompt": True, "mood": 1},
    )
    assert learnt(tokenizer, example) == ["d<|end|>"]
    assert [text.split("`")[1] for text in example.warnings] == ["add_generation_prompt", "mood"]


def test_what_a_template_would_drop_is_written_into_the_text(with_template):
    tokenizer = with_template(ONE_EOS)
    messages = [user("When?"), reply(None, tool_calls=[call(port="Oban")]), RESULT, reply("Six.")]
    example = encoded(tokenizer, system="Be brief.", tools=TOOLS, messages=messages)
    spelt = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call><|end|>'
    assert tokenizer.decode(example.tokens) == (
        f"<|user|>\nBe brief.\n\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>\n\nWhen?<|end|>\n"
        f"<|assistant|>\n{spelt}\n<|user|>\n<tool_response>\n06:10\n</tool_response><|end|>\n"
        "<|assistant|>\nSix.<|end|>\n</s>"
    )
    assert learnt(tokenizer, example) == [spelt, "Six.<|end|>\n</s>"]
    named = [text.split("`")[1] for text in example.warnings]
    assert named == ["tools", "system", "tool", "tool_calls"]


def test_a_dropped_call_is_never_an_empty_reply(with_template):
    first_call_only = with_template(THINKING.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
    with pytest.raises(BadRow, match="drops one of its `tool_calls`"):
        encoded(first_call_only, messages=CALLS)
    # Nor through the function that users' own workloads call.
    with pytest.raises(BadRow, match="`tool_calls`"):
        encode_chat(with_template(ONE_EOS), CALLS)


def test_a_template_that_wants_arguments_as_text(with_template):
    template = THINKING.replace("c.function | tojson", "'(' + c.function.arguments + ')'")
    tokenizer = with_template(template)
    example = encoded(tokenizer, messages=CALLS)
    assert learnt(tokenizer, example)[0].startswith('<call>({"port": "Oban"})</call>')


def test_plain_prompts_need_no_template(with_template):
    tokenizer = with_template(None)
    row = {"prompt": "It is", "completion": " late."}
    example = encode_conversation(tokenizer, read_conversation(row, plain_prompts=True))
    assert tokenizer.decode(example.tokens) == "It is late.</s>"
    assert learnt(tokenizer, example) == [" late.</s>"]
    with pytest.raises(UserError, match="prompt_completion=plain"):
        encoded(tokenizer, **row)


def test_trls_masks_of_a_tokenised_row():
    row = {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]}
    example = from_columns(row | {"seq_lengths": [1, 2]}, 10)
    assert example.supervised == [False, True, False] and "`seq_lengths`" in example.warnings[0]


@pytest.mark.slow
def test_rows_are_the_same_after_parquet_has_filled_them_with_nulls(with_template, tmp_path):
    import pyarrow
    from pyarrow import parquet

    rows = [
        {"messages": CALLS, "tools": TOOLS},
        {"messages": CHATS[0], "tools": [tool("ferry", "route")]},
        {"question": "q", "answer": "a"},
    ]
    parquet.write_table(
        pyarrow.Table.from_struct_array(pyarrow.array(rows)), tmp_path / "a.parquet"
    )
    filled = [row.fields() for row in read_rows(str(tmp_path))]
    assert filled[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["day"] is None
    tokenizer = with_template(THINKING)
    for row, stored in zip(rows, filled, strict=True):
        assert encoded(tokenizer, **stored).tokens == encoded(tokenizer, **row).tokens


@pytest.mark.slow
def test_real_templates_that_drop_calls(tokenizers):
    for tokenizer in tokenizers.values():
        replies = learnt(tokenizer, encoded(tokenizer, messages=CALLS, tools=TOOLS))
        assert all(text.endswith(tokenizer.eos_token) for text in replies)
        assert [text.count('"tide"') for text in replies] == [2, 0, 1]
        assert replies[1] == f"At six.{tokenizer.eos_token}"


def model_with(folder, template, added=()):
    architecture = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2}
    architecture |= {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 258}
    write_random_model(folder, architecture, seed=0)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


SHAREGPT = [
    {"from": "human", "value": "When?"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {}}'},
    {"from": "observation", "value": "06:10"},
    {"from": "gpt", "value": "Six."},
]
ALPACA = {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "", "output": "A"}
# A workload, its model's template, a file, its number of rows, and their supervised text.
FIELD = {
    "alpaca.json": ("llama2", None, json.dumps([ALPACA]), 1, "a</s>A</s>"),
    "qa.csv": ("llama2", None, 'instruction,input,output\n"a, b",c,D\ne,,F\n', 2, "D</s>F</s>"),
    "thinking.jsonl": (
        "qwen",
        THINKING,
        lines(*({"messages": chat} for chat in CHATS[:2])),
        2,
        "<think></think>18<|end|>18<|end|>18<|end|>",
    ),
    "sharegpt.json": (
        "granite",
        None,
        json.dumps([{"conversations": SHAREGPT, "tools": json.dumps([TOOLS[0]["function"]])}]),
        1,
        '<|tool_call|>[{"name": "tide", "arguments": {}}]</s>Six.</s>',
    ),
    "calls.jsonl": (
        "qwen",
        THINKING,
        lines({"messages": [user("When?"), reply("", tool_calls=[call()])], "tools": TOOLS}),
        1,
        '<think></think><call>{"name": "tide", "arguments": {}}</call><|end|>',
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELD)
def test_what_users_have_trains_whole(task, tmp_path, name):
    workload, template, content, count, expected = FIELD[name]
    (tmp_path / name).write_text(content)
    model = model_with(tmp_path / "model", template) if template else "random"
    ours = task(
        f"finetune_{workload}", dataset=tmp_path / name, model=model, batch_size=count, max_steps=1
    )
    assert ours.run() == 0
    assert (ours.data["examples"], ours.data["skipped"], ours.data["warnings"]) == (count, 0, [])
    [step] = events(ours.session.run_dir, "step")
    # A token is a byte, or the EOS.
    assert step["supervised_tokens"] == len(expected.replace("</s>", "."))


@pytest.mark.slow
def test_the_job_names_what_it_leaves_out(task, tmp_path, capsys):
    model = model_with(tmp_path / "model", ONE_EOS, added=["[SLOT]"])
    beyond = {"question": "Q", "answer": "[SLOT]"}
    with_image = {"prompt": "Q</s>", "completion": "A", "images": ["a.png"]}
    (tmp_path / "a.jsonl").write_text(lines(beyond, with_image, with_image))
    ours = task("finetune_qwen", dataset=tmp_path / "a.jsonl", model=model, max_steps=1)
    assert ours.run() == 0
    said = capsys.readouterr().out
    assert "a.jsonl:1: the tokenizer gives '[SLOT]' the id 258, beyond the model's" in said
    assert "a.jsonl:2: the column `images` is not used (2 of 2 rows)" in said
    assert "Set prompt_completion=plain" in said
    assert (
        len(json.loads((ours.session.run_dir / "result.json").read_text())["data"]["warnings"]) == 2
    )
    (tmp_path / "a.jsonl").write_text(lines(beyond))
    with pytest.raises(UserError, match=r"no usable row.*resize_token_embeddings"):
        task("finetune_qwen", dataset=tmp_path / "a.jsonl", model=model).build()
