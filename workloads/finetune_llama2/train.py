"""An instruction tune of Llama 2, from `messages` or from instruction and response."""

import random
from collections.abc import Iterator

from llmb_run.train.entry import main
from llmb_run.train.finetune.encoding import chat_messages, encode_chat
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.task import Fields, Finetune
from llmb_run.train.rows import text_field

# The base model has no template. This is the layout that its chat version was trained on.
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ ' ' + message.content + eos_token }}{% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}[INST] {% endif %}"
    "{% if message.role == 'system' %}{{ '<<SYS>>\\n' + message.content + '\\n<</SYS>>\\n\\n' }}"
    "{% else %}{{ message.content }} [/INST]{% endif %}{% endif %}{% endfor %}"
)
_WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heath", "inlet", "knoll"]


class Llama2(Finetune):
    """Trains on chats, or on an instruction with optional context and its response."""

    def prepare_tokenizer(self) -> None:
        self.tokenizer.chat_template = self.tokenizer.chat_template or _TEMPLATE

    def encode(self, fields: Fields) -> Example:
        if fields.get("messages") is not None:
            return encode_chat(self.tokenizer, chat_messages(fields["messages"]))
        context = fields.get("input") or fields.get("context") or ""
        request = f"{text_field(fields, 'instruction', 'prompt')}\n\n{context}".strip()
        response = text_field(fields, "response", "output", "completion")
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": response}]
        return encode_chat(self.tokenizer, turns)

    def synthetic_rows(self) -> Iterator[Fields]:
        rng = random.Random(self.params.seed)
        while True:
            words = rng.sample(_WORDS, rng.randint(2, 6))
            verb, answer = rng.choice([("Sort", sorted(words)), ("Reverse", words[::-1])])
            yield {"instruction": f"{verb}: {' '.join(words)}", "response": " ".join(answer)}


if __name__ == "__main__":
    main(Llama2)
