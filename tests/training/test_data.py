"""Reading, masking and ordering examples."""

import gzip
import json
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from llmb_run.contract.errors import UserError
from llmb_run.train.data.order import balanced_bins, samples_at
from llmb_run.train.finetune.encoding import encode_chat, encode_text, from_columns
from llmb_run.train.finetune.examples import Example, Examples, write_examples
from llmb_run.train.finetune.random_model import byte_tokenizer, write_random_model
from llmb_run.train.rows import read_rows
from support import WORKLOADS
from support.hub import hub
from support.kubernetes import free_port

pytestmark = pytest.mark.train

ROWS = [{"question": f"Café {n}?\u2028", "answer": n} for n in range(3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [
    {"role": role, "content": text}
    for role, text in (
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Hello"),
        ("assistant", "Bye"),
    )
]


def supervised_text(tokenizer, example):
    return tokenizer.decode(
        [t for t, flag in zip(example.tokens, example.supervised, strict=True) if flag]
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode("utf-8-sig")),
        ("a.JSONL", ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode()),
        ("a.jsonl", LINES.rstrip().encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
    ],
    ids=["bom", "crlf", "utf-16", "gzip", "list"],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for source in (tmp_path / name, tmp_path):
        assert [row.fields() for row in read_rows(str(source))] == ROWS


@pytest.mark.parametrize(
    "names",
    [
        "train/a.jsonl x/training_2/b.jsonl test/a.jsonl x/dev-1/a.jsonl other.jsonl",
        "my.train.jsonl a/train2.jsonl a_valid.jsonl val.jsonl eval-0.jsonl pretrain.jsonl",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl "
        "data/test-00000-of-00001.jsonl",
        "a.jsonl b/latest.jsonl .c.jsonl .d/e.jsonl __MACOSX/a.jsonl config.json",
    ],
    ids=["folders", "names", "shards", "none"],
)
def test_a_folders_training_files_are_those_of_datasets(tmp_path, names, capsys):
    from datasets.data_files import DataFilesDict, get_data_patterns

    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": str(tmp_path / name)}))
    splits = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    assert {row.fields()["text"] for row in read_rows(str(tmp_path))} == set(splits["train"])
    log = capsys.readouterr().err
    assert [name for name in names.split() if name not in log and name[0] not in "._"] == []


def test_of_a_saved_data_set_the_train_split_is_read(tmp_path, capsys):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_list([{"text": name}]) for name in ("test", "train")}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert [row.fields() for row in read_rows(str(tmp_path))] == [{"text": "train"}]
    assert "Left out (not the train split): test/" in capsys.readouterr().err
    assert [row.fields() for row in read_rows(str(tmp_path / "test"))] == [{"text": "test"}]


@pytest.mark.parametrize("as_list", [False, True], ids=["lines", "list"])
def test_a_piped_file_loses_no_row(tmp_path, as_list):
    rows = [{"text": f"row {number}"} for number in range(10_000)]
    text = json.dumps(rows) if as_list else "\n".join(map(json.dumps, rows))
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    found = list(read_rows(str(pipe)))
    assert [row.fields() for row in found] == rows
    assert found[-1].where == (f"{pipe}, row 10000" if as_list else f"{pipe}:10000")


def test_bad_rows_are_counted_and_reported_with_their_lines(task, tmp_path, capsys):
    long = json.dumps({"question": "x" * 600, "answer": "y"})
    (tmp_path / "a.jsonl").write_bytes(
        f'{LINES}\n{{"question": \n{long}\n[1]\n{{"question": "q"}}\n'.encode() + b'"\xe9"\n'
    )
    ours = task("finetune_qwen", dataset=tmp_path / "a.jsonl")
    ours.build()
    assert (ours.data["examples"], ours.data["skipped"]) == (3, 5)
    out = capsys.readouterr().out
    for message in (
        "5: it is not valid JSON",
        "6: it has no token to train on within seq_len=512",
        "7: it is not a JSON object",
        "8: it has no text in `answer`",
        "9: it is not UTF-8",
    ):
        assert f"a.jsonl:{message}" in out
    with pytest.raises(UserError, match=r"no usable row.*a\.jsonl:1: .*seq_len=4"):
        task("finetune_qwen", dataset=tmp_path / "a.jsonl", seq_len=4).build()


@pytest.mark.slow
def test_assistant_turns_and_their_end_tokens_are_supervised_though_the_end_is_the_padding(
    tokenizers,
):
    for tokenizer in (*tokenizers.values(), byte_tokenizer()):
        assert tokenizer.pad_token_id == tokenizer.eos_token_id
        example = encode_chat(tokenizer, [{"role": "system", "content": "Be brief."}, *CHAT])
        assert (
            supervised_text(tokenizer, example)
            == f"Hello{tokenizer.eos_token}Bye{tokenizer.eos_token}"
        )


def test_there_is_one_bos_at_most(task):
    ours = task("finetune_llama2")
    ours.tokenizer = tokenizer = byte_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.chat_template = None
    ours.prepare_tokenizer()
    example = ours.encode({"instruction": "Add", "context": "1 1", "response": "2"})
    assert tokenizer.decode(example.tokens) == "<s>[INST] Add\n\n1 1 [/INST] 2</s>"
    assert supervised_text(tokenizer, example) == "2</s>"
    with_system = ours.encode({"messages": [{"role": "system", "content": "S"}, *CHAT[:2]]})
    assert (
        tokenizer.decode(with_system.tokens)
        == "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nHi [/INST] Hello</s>"
    )
    for text in ("e4", "<s>e4</s>"):
        assert tokenizer.decode(encode_text(tokenizer, text).tokens) == "<s>e4</s>"


def test_padding_in_a_tokenised_row_is_found_by_its_mask():
    row = {
        "input_ids": [0, 0, 5, 6, 0],
        "attention_mask": [0, 0, 1, 1, 1],
        "labels": [-100, -100, -100, 6, 0],
    }
    assert from_columns(row, 10) == Example([5, 6, 0], [False, True, True])


@pytest.mark.slow
def test_memory_stays_flat_as_a_file_grows_tenfold(tmp_path):
    peaks = []
    for count in (1000, 10_000):
        path = tmp_path / f"{count}.jsonl"
        path.write_text((json.dumps({"input_ids": list(range(40))}) + "\n") * count)
        tracemalloc.start()
        write_examples(
            tmp_path / str(count),
            read_rows(str(path)),
            lambda row: from_columns(row.fields(), 99),
            64,
        )
        assert len(Examples(tmp_path / str(count))) == count
        samples_at(0, count, 0, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1000])
def test_each_epoch_is_a_permutation_of_its_own(count):
    first, second = samples_at(3, count, 0, 2 * count).reshape(2, count).tolist()
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 7 or first not in (
        second,
        sorted(first),
        samples_at(4, count, 0, count).tolist(),
    )
    assert samples_at(3, count, count - 1, 2).tolist() == [first[-1], second[0]]


def test_ranks_get_about_equal_tokens():
    lengths = np.random.default_rng(0).integers(50, 500, 64)
    bins = balanced_bins(lengths, 8, range(8))
    assert sorted(np.concatenate(bins)) == list(range(64))
    assert max(lengths[members].sum() for members in bins) < 1.03 * lengths.sum() / 8


@pytest.mark.slow
def test_a_gated_model_and_an_offline_node_say_what_to_do(tmp_path):
    def download(address):
        env = {
            **os.environ,
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "hf_made_up",
        }
        command = [
            sys.executable,
            WORKLOADS / "finetune_llama2/train.py",
            "--model_size=7b",
            "--download_only",
        ]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (
            done.returncode == 1
            and "Traceback" not in done.stderr
            and "hf_made_up" not in done.stderr
        )
        return done.stderr

    with hub() as address:
        assert "is a gated model. Accept its licence" in download(address)
    assert "cannot be reached. Run `llmb-install`" in download(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("long.jsonl", lambda: '{"a": 1}\n' + "x" * 20_000_000, r"long.jsonl:2: .* 16,000,000"),
        ("long.json", lambda: '[{}, "' + "x" * 20_000_000 + '"]', r"item 2 .* 16,000,000"),
        ("deep.json", lambda: "[{}, " + "[" * 100_000, "item 2: it is nested more than 200 deep"),
    ],
)
def test_a_row_beyond_a_limit_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text())
    with pytest.raises(UserError, match=message):
        list(read_rows(str(tmp_path / name)))


@pytest.mark.parametrize("depth", [300, 100_000])
def test_a_line_that_is_nested_too_deep_is_a_bad_row(tmp_path, depth):
    (tmp_path / "rows.jsonl").write_text('{"a": ' + "[" * depth + "]" * depth + '}\n{"a": 1}\n')
    bad, good = read_rows(str(tmp_path / "rows.jsonl"))
    assert str(bad.value) == "it is nested more than 200 deep" and good.fields() == {"a": 1}


def test_a_saved_model_is_as_readable_as_its_folder(tmp_path):
    architecture = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2}
    architecture |= {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 300}
    before = os.umask(0o007)
    try:
        folder = write_random_model(tmp_path / "base", architecture, seed=0)
    finally:
        os.umask(before)
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o660
