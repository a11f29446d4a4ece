"""Text from a language model."""

import json
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, overload

from . import _native
from ._errors import Error, InputError
from ._options import Options, check_keywords, listed
from ._process import PROCESS, SPAWN, Loaded, read

Chat = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]


@dataclass
class Decoding:
    """The keywords of `generate` and `chat`. What is `None` is left to the model, or else decoding is greedy."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Iterable[str] = ()
    schema: Any = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k"):
            if (getattr(self, name) or 0) < 0:
                raise InputError(f"{name} must be 0 or more, not {getattr(self, name)}")
        schema = self.schema.model_json_schema() if hasattr(self.schema, "model_json_schema") else self.schema
        sources = {
            "schema": schema if schema is None or isinstance(schema, str) else json.dumps(schema),
            "regex": self.regex,
            "gbnf" if "::=" in (self.grammar or "") else "lark": self.grammar,
        }
        given = [(kind, source) for kind, source in sources.items() if source is not None]
        if len(given) > 1:
            raise InputError("only one of schema, regex and grammar can be given")
        if given:
            PROCESS.start("a schema or a grammar")
        self.constraint, self.stops = next(iter(given), None), listed(self.stop or ())


class Text(str):
    """A generated text. Its `finish_reason` is "stop" if the model ended it or a stop string came, or else "length"."""

    __module__ = "flowg"
    finish_reason: str | None


class Stream(Iterator[str]):
    """The pieces of a text as they come. Closing or dropping it ends the generation."""

    __module__ = "flowg"

    def __init__(self, generator: _native.Generator, prompt: Sequence[int], decoding: Decoding) -> None:
        self._generator, self._has_begun, self._forks = generator, False, PROCESS.forks
        self._text: object = generator.start(prompt, decoding)
        self.finish_reason: str | None = None

    def __next__(self) -> str:
        if self._forks != PROCESS.forks:
            raise Error(f"a stream cannot go on in a forked process; {SPAWN}")
        piece = ""
        try:
            while self._text is not None and not piece:
                piece, self.finish_reason = self._generator.advance(self._text, self._has_begun)
                if self.finish_reason:
                    self.close()
        except BaseException:
            self.close()
            raise
        if not piece:
            raise StopIteration
        self._has_begun = True
        return piece

    def close(self) -> None:
        """Ends the generation."""
        self._text = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _whole(self) -> Text:
        text = Text("".join(self))
        text.finish_reason = self.finish_reason
        return text


def message_parts(message: Mapping[str, Any], number: int) -> tuple[str, str, dict[str, str]]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {number} must be a dict such as {{"role": "user", "content": "Hello"}}')
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"the content of message {number} must be text, or a list of parts of text")
    fields = {name: json.dumps(value) for name, value in message.items() if name not in ("role", "content")}
    return message["role"], content, fields


def token_ids(tokens: Iterable[int]) -> list[int]:
    ids = list(tokens)
    for token in ids:
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < 2**32:
            raise InputError(f"{token!r} is no token id")
    return ids


class LanguageModel(Loaded[_native.Generator]):
    """A language model, as `flowg.load` gives it. Texts that are asked for together, in a list or from several threads,
    are decoded as one batch, and a prompt starts from the longest prefix that an earlier one left in the KV cache.

    The keywords of `generate` and `chat` are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
    `repetition_penalty`, `frequency_penalty`, `presence_penalty`, `seed`, `logit_bias` and `stop`, and one of `schema`
    (a dict, JSON or a Pydantic class), `regex` and `grammar` (GBNF or Lark).
    """

    __module__ = "flowg"

    def _open(self, source: _native.Source, options: Options) -> _native.Generator:
        draft = read(str(options.draft), replace(options, lora=(), quantize=None)) if options.draft else None
        return _native.Generator(source, draft, options, options)

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._native.device

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return self._native.context

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of a text. The spelling of a control token is that token."""
        return self._native.encode(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The text of some ids, without control tokens."""
        return self._native.decode(token_ids(tokens))

    def _complete(self, prompts: list[Sequence[int]], is_list: bool, stream: bool, keywords: dict[str, Any]) -> Any:
        check_keywords(keywords, Decoding, "setting")
        decoding = Decoding(**keywords)
        streams = [Stream(self._native, prompt, decoding) for prompt in prompts]
        try:
            results = streams if stream else [one._whole() for one in streams]
        except BaseException:
            for one in streams:
                one.close()
            raise
        return results if is_list else results[0]

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **decoding: Any) -> Text: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **decoding: Any) -> Stream: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], *, stream: bool = False, **decoding: Any) -> list[Any]: ...
    def generate(self, prompt: Any, *, stream: bool = False, **decoding: Any) -> Any:
        """What follows a text or some token ids, with no chat template. A list of prompts gives a list."""
        prompt = prompt if isinstance(prompt, str) else list(prompt)
        is_list = not isinstance(prompt, str) and all(hasattr(one, "__len__") for one in prompt)
        prompts = [
            self.tokenize(one) if isinstance(one, str) else token_ids(one) for one in (prompt if is_list else [prompt])
        ]
        return self._complete([*prompts], is_list, stream, decoding)

    @overload
    def chat(self, messages: str | Chat, *, stream: Literal[False] = False, **decoding: Any) -> Text: ...
    @overload
    def chat(self, messages: str | Chat, *, stream: Literal[True], **decoding: Any) -> Stream: ...
    @overload
    def chat(self, messages: Sequence[Chat], *, stream: bool = False, **decoding: Any) -> list[Any]: ...
    def chat(self, messages: Any, *, stream: bool = False, **decoding: Any) -> Any:
        """The answer to a list of messages, or to a user's one text. A list of chats gives a list.

        A last message of the assistant is continued. The keyword `variables` is a dict for the chat template, such as
        `{"enable_thinking": False}`.
        """
        variables = {name: json.dumps(value) for name, value in decoding.pop("variables", {}).items()}
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        is_list = all(isinstance(one, list | tuple) for one in messages)
        chats = [[message_parts(it, at) for at, it in enumerate(one)] for one in (messages if is_list else [messages])]
        return self._complete([self._native.encode_chat(one, variables) for one in chats], is_list, stream, decoding)
