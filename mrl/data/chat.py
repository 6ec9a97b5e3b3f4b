"""Turns prompts into token ids through a chat template."""

import re
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from mrl.config.schema import Data
from mrl.data.columns import Problems
from mrl.errors import UserError
from mrl.types import Messages, Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ENCODE_BATCH = 1024


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self.template = None
        if data.chat_template == "model" and not tokenizer.chat_template:
            raise UserError(
                "the model's tokenizer has no chat template; set data.chat_template to a Jinja file, "
                "or to none to use each prompt's text as it is"
            )
        if data.chat_template == "none" and (data.system_prompt or data.chat_template_args):
            raise UserError(
                "data.system_prompt and data.chat_template_args need a template, but data.chat_template is none"
            )
        if data.chat_template not in ("model", "none"):
            try:
                self.template = Path(data.chat_template).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UserError(f"cannot read data.chat_template ({error}); give a Jinja file, model or none") from None
        controls = sorted((t.content for t in tokenizer.added_tokens_decoder.values() if t.special), key=len)
        self.control_text = re.compile("|".join(map(re.escape, reversed(controls))) or "(?!)")
        self.fence = uuid.uuid4().hex

    def encode(self, problems: Problems) -> list[Prompt]:
        texts = []
        for index, prompt in enumerate(problems.prompts):
            try:
                texts.append(self._render(prompt))
            except (TemplateError, UserError) as error:
                raise UserError(f"{problems.table.where(index)}: the chat template cannot format it: {error}") from None
        batches = (texts[start : start + ENCODE_BATCH] for start in range(0, len(texts), ENCODE_BATCH))
        ids = [ids for batch in batches for ids in self._encode_batch(batch)]
        return list(map(Prompt, problems.prompts, ids, problems.answers, problems.table.rows))

    def _render(self, prompt: str | Messages) -> str:
        if self.data.chat_template == "none":
            if not isinstance(prompt, str):
                raise UserError("it is a list of messages, but data.chat_template is none")
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.data.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.data.system_prompt}, *messages]
        # Text that spells a control token is fenced off, to be encoded as the plain text that it is.
        fenced = [m | {"content": self.control_text.sub(self._fence_off, m["content"])} for m in messages]
        options: dict[str, Any] = {"add_generation_prompt": True, **self.data.chat_template_args}
        return str(self.tokenizer.apply_chat_template(fenced, chat_template=self.template, tokenize=False, **options))

    def _fence_off(self, match: re.Match[str]) -> str:
        return f"{self.fence}{match[0]}{self.fence}"

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=self.data.chat_template == "none")["input_ids"]
        return [
            self._encode_fenced(text) if self.fence in text else ids for text, ids in zip(texts, encoded, strict=True)
        ]

    def _encode_fenced(self, text: str) -> list[int]:
        return [
            token
            for index, part in enumerate(text.split(self.fence))
            for token in self.tokenizer.encode(part, add_special_tokens=False, split_special_tokens=index % 2 == 1)
        ]
