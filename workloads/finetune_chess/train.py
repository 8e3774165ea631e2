"""CodeLlama learns chess games as text."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.train.entry import main
from llmb_run.train.finetune.encoding import encode_text
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.generation import continuations
from llmb_run.train.finetune.task import Fields, Finetune
from llmb_run.train.rows import BadRow, Row, text_field

_POSITIONS_A_GAME = 4


def game_text(fields: Fields) -> str:
    moves = fields.get("Moves")
    if moves is None:
        return text_field(fields, "text", "Moves")
    if isinstance(moves, str):
        moves = re.findall(r"""[^\s,'"\[\]]+""", moves)
    if not isinstance(moves, list) or not moves or not all(isinstance(m, str) for m in moves):
        raise BadRow("`Moves` holds no moves")
    return " ".join(moves)


class Chess(Finetune):
    """python-chess is optional, so `games` is imported only where it is needed."""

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
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        if not (pgn_files := [file for file in found if file.suffix.lower() == ".pgn"]):
            yield from super().rows()
        for file in pgn_files:
            from games import read_pgn

            yield from read_pgn(file)

    def synthetic_rows(self) -> Iterator[Fields]:
        from games import random_game

        dice = random.Random(self.params.seed)
        while True:
            yield {"Moves": random_game(dice)}

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        from games import legal_move, positions

        dice, asked = random.Random(0), []
        for fields in held_out:
            seen = list(positions(game_text(fields)))[:40]
            asked += dice.sample(seen, min(len(seen), _POSITIONS_A_GAME))
        if not asked:
            raise UserError("No held-out game is in UCI or SAN notation. Set eval_examples=0.")
        prompts = [(self.tokenizer.bos_token or "") + text for text, _ in asked]
        answers = continuations(model, self.tokenizer, prompts, 10)
        legal = [legal_move(board, text) for (_, board), text in zip(asked, answers, strict=True)]
        return {"legal_moves": sum(map(bool, legal)) / len(legal)}


if __name__ == "__main__":
    main(Chess)
