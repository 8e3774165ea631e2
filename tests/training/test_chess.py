"""Games in every layout, and the evaluation of moves."""

import json

import chess
import pytest

from support.ranks import load_module

pytestmark = pytest.mark.train

games, train = (load_module("finetune_chess", name) for name in ("games", "train"))
MOVES = ["e2e4", "e7e5", "g1f3"]


def texts(ours):
    return [train.game_text(row.fields()) for row in ours.rows()]


def test_every_layout_gives_the_same_text(task, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"Moves": [MOVES], "Result": ["*"]}), tmp_path / "a.parquet"
    )
    rows = [{"text": " ".join(MOVES)}, {"Moves": MOVES}, {"Moves": str(MOVES)}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.PGN").write_bytes(
        '[Event "é"]\r\n\r\n1. e4 {best} e5 (1... c5) 2. Nf3 *\r\n'.encode("utf-8-sig")
    )
    for name in ("a.parquet", "a.jsonl", "a.PGN"):
        assert set(texts(task("finetune_chess", data_path=tmp_path / name))) == {"e2e4 e7e5 g1f3"}


def test_real_games_have_their_known_lengths(task, test_data):
    lengths = [
        len(text.split()) for text in texts(task("finetune_chess", dataset=test_data / "data/pgn"))
    ]
    assert lengths == [41, 83, 26, 76, 42, 102, 43, 128]


def test_an_illegal_game_is_reported_with_its_line(task, tmp_path):
    (tmp_path / "a.pgn").write_text('[Round "1"]\n\n1. e4 *\n\n[Round "2"]\n\n1. e4 Ke3 *\n')
    ours = task("finetune_chess", dataset=tmp_path / "a.pgn")
    ours.build()
    [fault] = ours.data["faults"]
    assert "a.pgn:5: the game cannot be replayed" in fault


def test_generated_games_are_legal_and_seeded(task):
    rows = task("finetune_chess").synthetic_rows()
    first = next(rows)
    assert first == next(task("finetune_chess").synthetic_rows()) != next(rows)
    board = chess.Board()
    for move in first["Moves"]:
        board.push_uci(move)  # raises if it is illegal


def test_the_share_of_legal_moves(task, monkeypatch):
    assert [text for text, _ in games.positions("1. e4 e5 2.Nf3 1-0")] == ["1. e4", "1. e4 e5"]
    ours = task("finetune_chess", eval_examples=1, max_steps=1)
    assert ours.run() == 0
    monkeypatch.setitem(
        ours.evaluate.__globals__,
        "continuations",
        lambda *arguments: [" e7e5 x", " 1... c5", " e2e4", " 0000"],
    )
    assert ours.evaluate(None, [{"Moves": MOVES[:2]}] * 4) == {"legal_moves": 0.5}
