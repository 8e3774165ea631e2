"""CodeLlama learns chess games as text."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmb_run.contract.dataset.files import GAMES
from llmb_run.contract.errors import UserError
from llmb_run.train.entry import main
from llmb_run.train.finetune.encoding import encode_text
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.generation import continuations
from llmb_run.train.finetune.task import Fields, Finetune
from llmb_run.train.rows import BadRow, Row, chosen_files, file_rows, text_field

_POSITIONS_PER_GAME = 4


def game_text(fields: Fields) -> str:
    """Return a row's game as text: its `Moves` joined by spaces, or else its `text`."""
    moves = fields.get("Moves")
    if moves is None:
        return text_field(fields, "text", "Moves")
    if isinstance(moves, str):
        moves = re.findall(r"""[^\s,'"\[\]]+""", moves)
    if not isinstance(moves, list) or not moves or not all(isinstance(move, str) for move in moves):
        raise BadRow("`Moves` has no moves")
    return " ".join(moves)


class Chess(Finetune):
    """Trains on whole games as plain text.

    python-chess is optional, so `games` is imported only where it is needed.
    """

    flag_aliases = {
        "--data_path": "dataset",
        "--model_name_or_path": "model",
        "--batch_size_per_device": "batch_size",
        "--gradient_accumulation_steps": "grad_accum",
        "--max_training_steps": "max_steps",
        "--max_seq_length": "seq_len",
        "--num_epochs": "epochs",
        "--no_fsdp": {"strategy": "ddp"},
    }

    def encode(self, fields: Fields) -> Example:
        return encode_text(self.tokenizer, game_text(fields))

    def rows(self) -> Iterator[Row]:
        path = Path(self.params.dataset)
        if not path.exists():
            yield from super().rows()
            return
        for file in chosen_files(path, GAMES):
            if file.suffix.lower() == GAMES:
                from games import read_pgn

                yield from read_pgn(file)
            else:
                yield from file_rows(file)

    def synthetic_rows(self) -> Iterator[Fields]:
        from games import random_game

        rng = random.Random(self.params.seed)
        while True:
            yield {"Moves": random_game(rng)}

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        """Return the share of the model's next moves that are legal, at sampled positions."""
        from games import legal_move, positions

        rng = random.Random(0)
        sampled = []
        for fields in held_out:
            candidates = list(positions(game_text(fields)))[:40]
            sampled += rng.sample(candidates, min(len(candidates), _POSITIONS_PER_GAME))
        if not sampled:
            raise UserError("No held-out game is in UCI or SAN notation. Set eval_examples=0.")
        prompts = [(self.tokenizer.bos_token or "") + text for text, _ in sampled]
        answers = continuations(model, self.tokenizer, prompts, 10)
        moves = [legal_move(board, text) for (_, board), text in zip(sampled, answers, strict=True)]
        legal = [move for move in moves if move is not None]
        return {"legal_moves": len(legal) / len(moves)}


if __name__ == "__main__":
    main(Chess)
