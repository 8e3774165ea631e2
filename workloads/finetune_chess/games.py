"""The code that needs python-chess: PGN files, random legal games and move validation."""

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

import chess
import chess.pgn

from llmb_run.contract.text import open_text
from llmb_run.train.rows import BadRow, Row

_MOVE_NUMBER = re.compile(r"^\d+\.+")


class _CountedLines:
    """Wraps a file to record the line on which a game starts, for messages."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._number = 0
        self.first_with_text: int | None = None

    def readline(self) -> str:
        line = self._file.readline()
        self._number += 1
        if line.strip() and self.first_with_text is None:
            self.first_with_text = self._number
        return line


class _QuietBuilder(chess.pgn.GameBuilder[chess.pgn.Game]):
    def handle_error(self, error: Exception) -> None:
        self.game.errors.append(error)


def read_pgn(path: Path) -> Iterator[Row]:
    """Yield one row for each game of a PGN file, with its main line as UCI moves."""
    with open_text(path, errors="replace") as file:
        lines = _CountedLines(file)
        while game := chess.pgn.read_game(cast(TextIO, lines), Visitor=_QuietBuilder):
            yield Row(f"{path}:{lines.first_with_text}", _fields(game))
            lines.first_with_text = None


def _fields(game: chess.pgn.Game) -> Any:
    if game.errors:
        return BadRow(f"the game cannot be replayed: {game.errors[0]}")
    if type(game.board()) is not chess.Board or game.board() != chess.Board():
        return BadRow("the game does not start from the standard position")
    return {"Moves": [move.uci() for move in game.mainline_moves()]}


def random_game(rng: random.Random) -> list[str]:
    """Return up to 60 random legal moves, in UCI notation."""
    board = chess.Board()
    for _ in range(rng.randint(10, 60)):
        if moves := sorted(board.legal_moves, key=chess.Move.uci):
            board.push(rng.choice(moves))
    return [move.uci() for move in board.move_stack]


def positions(text: str) -> Iterator[tuple[str, chess.Board]]:
    """Yield the text so far and the board before each move but the first. Takes UCI or SAN."""
    board = chess.Board()
    end = 0
    for word in re.finditer(r"\S+", text):
        if move := legal_move(board, word[0]):
            if board.move_stack:
                yield text[:end], board.copy(stack=False)
            board.push(move)
            end = word.end()
        elif board.move_stack and _MOVE_NUMBER.sub("", word[0]):
            return


def legal_move(board: chess.Board, text: str) -> chess.Move | None:
    """Return the legal move that the text starts with, after any move number, or None."""
    words = _MOVE_NUMBER.sub("", text.strip()).split()
    if not words:
        return None
    for parse in (board.parse_uci, board.parse_san):
        try:
            return parse(words[0].rstrip(",!?")) or None  # a null move does not count
        except ValueError:
            continue
    return None
