"""All that needs python-chess: PGN, random legal games, and judging a move."""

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
    """A file that notes the line at which a game starts, for messages."""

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
    """One row for each game of a PGN file, with its main line as UCI moves."""
    with open_text(path, errors="replace") as file:
        lines = _CountedLines(file)
        while game := chess.pgn.read_game(cast(TextIO, lines), Visitor=_QuietBuilder):
            yield Row(f"{path}:{lines.first_with_text}", _fields(game))
            lines.first_with_text = None


def _fields(game: chess.pgn.Game) -> Any:
    if game.errors:
        return BadRow(f"the game cannot be replayed: {game.errors[0]}")
    if type(game.board()) is not chess.Board or game.board() != chess.Board():
        return BadRow("the game does not start from the usual position")
    return {"Moves": [move.uci() for move in game.mainline_moves()]}


def random_game(rng: random.Random) -> list[str]:
    """Up to 60 random legal moves, in UCI notation."""
    board = chess.Board()
    for _ in range(rng.randint(10, 60)):
        if moves := sorted(board.legal_moves, key=chess.Move.uci):
            board.push(rng.choice(moves))
    return [move.uci() for move in board.move_stack]


def positions(text: str) -> Iterator[tuple[str, chess.Board]]:
    """The text so far and the board, before each move but the first. UCI and SAN both work."""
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
    """The move that the text starts with, after any move number."""
    words = _MOVE_NUMBER.sub("", text.strip()).split()
    if not words:
        return None
    for parse in (board.parse_uci, board.parse_san):
        try:
            return parse(words[0].rstrip(",!?")) or None  # a null move is no move
        except ValueError:
            continue
    return None
