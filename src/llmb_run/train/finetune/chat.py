"""Fine-tuning on conversations in any of the common data set layouts."""

from dataclasses import replace

from llmb_run.contract.dataset.conversation import Conversation, PlainText
from llmb_run.contract.dataset.layouts import read_conversation
from llmb_run.train.finetune.encoding import encode_conversation
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.task import Fields, Finetune


class ChatFinetune(Finetune):
    """The base class for fine-tuning on chats and instructions. A subclass may be empty."""

    def read(self, fields: Fields) -> Conversation | PlainText:
        """Parse a row. Override this to rename columns or to change the turns."""
        content = read_conversation(fields, self.params.prompt_completion == "plain")
        if isinstance(content, Conversation) and self._is_formatted(fields.get("prompt")):
            warning = (
                "`prompt` already has the model's special tokens, but the chat template is applied "
                "to it again. Set prompt_completion=plain to use it unchanged"
            )
            return replace(content, warnings=(*content.warnings, warning))
        return content

    def encode(self, fields: Fields) -> Example:
        return encode_conversation(self.tokenizer, self.read(fields))

    def _is_formatted(self, prompt: object) -> bool:
        if not isinstance(prompt, str):
            return False
        return any(token in prompt for token in self.tokenizer.all_special_tokens)
