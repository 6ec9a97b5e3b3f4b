"""The tokens that a model would have to write for a turn of its own."""

import copy
import os
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from jinja2 import TemplateError

from mrl.data.chat import ChatFormat
from mrl.data.columns import as_messages
from mrl.data.supervised.cells import BadRow
from mrl.data.supervised.chats import Demonstration
from mrl.errors import UserError
from mrl.types import Messages

# Tokens that are given, and tokens that are to be written after them.
Exchange = tuple[list[int], list[int]]
# The same as text. Plain text, which is all to be written, is given nothing.
Script = tuple[str | None, str]
# Few, since each turn of a long chat repeats all that came before it.
SCRIPTS_AT_ONCE = 128


class Replies:
    def __init__(self, chat: ChatFormat, end_tokens: frozenset[int]) -> None:
        self.chat, self.encoder, self.end_tokens = chat, chat.encoder, end_tokens
        self.eos = self.encoder.tokenizer.eos_token_id
        if self.eos is None:
            raise UserError("the model's tokenizer has no eos_token, so no reply could end; set one in its config")

    def exchanges(self, shown: Demonstration) -> Iterator[Exchange]:
        return self.encode(self.scripts(shown))

    def scripts(self, shown: Demonstration) -> Iterator[Script]:
        """Each turn follows the prompt that a rollout would give it, since a template may rewrite earlier turns."""
        if not shown.turns:
            yield None, str(shown.prompt)
            return
        chat = self._with_tools(shown.tools) if shown.tools else self.chat
        try:
            for index, turn in enumerate(shown.turns):
                if turn["role"] == "assistant":
                    before = [*as_messages(shown.prompt), *shown.turns[:index]]
                    given = chat.render(before if index else shown.prompt)
                    opened = None if chat.data.system_prompt else given
                    yield given, self._text(before, turn, chat.data.chat_template_args, opened)
        except (TemplateError, UserError) as error:
            raise BadRow(f"the chat template cannot format it: {error}") from None

    def encode(self, scripts: Iterable[Script]) -> Iterator[Exchange]:
        """Many at a time, which a tokenizer spreads over the cores."""
        for batch in batched(scripts, SCRIPTS_AT_ONCE):
            plain = iter(self.encoder.encode([text for given, text in batch if given is None], add_special_tokens=True))
            prompts = iter(self.chat.encode_rendered([given for given, _ in batch if given is not None]))
            replies = iter(self.encoder.continuations([text for given, text in batch if given is not None]))
            for given, _ in batch:
                if given is None:
                    ids = self._ended(next(plain), cuts=False)
                    yield ids[:1], ids[1:]
                else:
                    yield next(prompts), self._ended(next(replies), cuts=True)

    def reply(self, before: Messages, turn: dict[str, Any]) -> list[int]:
        """Through the token that ends it."""
        return self._ended(self.encoder.continuation(self._text(before, turn, {})), cuts=True)

    def _with_tools(self, tools: Any) -> ChatFormat:
        chat = copy.copy(self.chat)
        chat.data = chat.data.model_copy(update={"chat_template_args": chat.data.chat_template_args | {"tools": tools}})
        return chat

    def _text(self, before: Messages, turn: dict[str, Any], options: dict[str, Any], opened: str | None = None) -> str:
        """`opened` is `before` with the opening of a reply, where that is rendered already."""
        if self.chat.data.chat_template == "none":
            return self.encoder.fence_off(turn["content"])
        opened = opened or self.encoder.render(before, **{"add_generation_prompt": True, **options})
        closed = self.encoder.render([*before, turn], **options | {"add_generation_prompt": False})
        if closed.startswith(opened):
            return closed[len(opened) :]
        # A template may open a reply with words, such as <think>, that it leaves out of a finished one.
        shared = len(os.path.commonprefix([opened, closed]))  # noqa: RUF071
        return self.encoder.fence_off(turn["content"]).removeprefix(opened[shared:])

    def _ended(self, ids: list[int], cuts: bool) -> list[int]:
        """`cuts` drops what a template writes after the end, which no sampler would reach."""
        ends = [
            place for place, token in enumerate(ids) if token in self.end_tokens and (cuts or place == len(ids) - 1)
        ]
        return ids[: ends[-1] + 1] if ends else [*ids, self.eos]
