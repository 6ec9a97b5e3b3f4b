"""Writes completions in the shapes of OpenAI's API, whole or as a stream."""

import json
import time
import uuid
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiohttp import web

from mrl.data.text import Continuations, decode
from mrl.serve.openai_requests import ChatGeneration, Generation, TextGeneration
from mrl.types import Completion, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Json = dict[str, Any]
BROKEN = "\N{REPLACEMENT CHARACTER}"
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass
class Choice:
    tokenizer: "PreTrainedTokenizerBase"
    prompt_ids: list[int]
    completion: Completion
    sampling: Sampling

    @cached_property
    def pieces(self) -> Continuations:
        return Continuations(self.tokenizer)

    def text(self, *, continues: bool) -> str:
        """Without the stop token or string, which the token ids and log-probs keep."""
        ids = self.completion.token_ids
        ids = ids[:-1] if ids[-1] in self.sampling.stop_token_ids else ids
        text = self.pieces.decode(ids) if continues else decode(self.tokenizer, ids)
        return text[: min((text.index(stop) for stop in self.sampling.stop_strings if stop in text), default=None)]

    def tokens(self) -> list[str]:
        return [self.pieces.decode([token], specials=True) for token in self.completion.token_ids]

    def offsets(self) -> list[int]:
        """In the text. The tokens of one character share its offset."""
        offsets, offset, unfinished = [], 0, []
        for token in self.completion.token_ids:
            offsets.append(offset)
            unfinished.append(token)
            if not (piece := self.pieces.decode(unfinished)).endswith(BROKEN) or len(unfinished) == LONGEST_CHARACTER:
                offset, unfinished = offset + len(piece), []
        return offsets


def text_reply(model: str, body: TextGeneration, prompts: list[list[int]], choices: list[Choice]) -> web.Response:
    def describe(choice: Choice) -> Json:
        found: Json = {"text": choice.text(continues=True), "logprobs": None}
        if body.logprobs is not None:
            logprobs = {"tokens": choice.tokens(), "token_logprobs": choice.completion.logprobs}
            found["logprobs"] = logprobs | {"text_offset": choice.offsets(), "top_logprobs": None}
        return found | ({"prompt_token_ids": choice.prompt_ids} if body.return_token_ids else {})

    head = _head("cmpl", "text_completion", model)
    return _reply(head, body, prompts, choices, list(map(describe, choices)))


def chat_reply(model: str, body: ChatGeneration, prompts: list[list[int]], choices: list[Choice]) -> web.Response:
    def describe(choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text(continues=False)}
        return {"delta" if body.stream else "message": message, "logprobs": logprobs(choice) if body.logprobs else None}

    def logprobs(choice: Choice) -> Json:
        content = [
            {"token": token, "logprob": logprob, "bytes": None if BROKEN in token else list(token.encode())}
            for token, logprob in zip(choice.tokens(), choice.completion.logprobs, strict=True)
        ]
        return {"content": [each | {"top_logprobs": []} for each in content]}

    head = _head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)
    head |= {"prompt_token_ids": prompts[0]} if body.return_token_ids else {}
    return _reply(head, body, prompts, choices, list(map(describe, choices)))


def _head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _reply(
    head: Json, body: Generation, prompts: list[list[int]], choices: list[Choice], described: list[Json]
) -> web.Response:
    for index, (own, choice) in enumerate(zip(described, choices, strict=True)):
        own |= {"index": index, "finish_reason": choice.completion.finish_reason}
        own |= {"token_ids": choice.completion.token_ids} if body.return_token_ids else {}
    read, written = sum(map(len, prompts)), sum(len(choice.completion.token_ids) for choice in choices)
    usage = {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}
    if not body.stream:
        return web.json_response(head | {"choices": described} | usage)
    # An engine hands over a batch when it ends, so each choice is one event.
    chunks = [head | {"choices": [own]} for own in described]
    chunks += [head | {"choices": []} | usage] if body.stream_options.include_usage else []
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return web.Response(text=events, content_type="text/event-stream")
