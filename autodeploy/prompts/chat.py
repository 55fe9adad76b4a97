"""Conversations as prompts. What a user or a tool wrote stays text, also where it spells a special token."""

import functools
import secrets
from collections.abc import Callable, Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from autodeploy.frontend.tokenizer import render_chat

_OWN_ROLES = ("system", "developer", "assistant")  # models are steered by special tokens in these


class Chat:
    """A template renders to one string, in which its special tokens and a user's look alike.

    So a mark is put inside each of the user's, where it keeps the token from being recognised. A second tokenizer,
    which shares the first one's vocabulary, drops the marks once it has found the special tokens that are left.
    """

    def __init__(self, tokenizer: Any, encode: Callable[[str], list[int]]) -> None:
        self._tokenizer, self._encode, self._mark = tokenizer, encode, secrets.token_hex(8)
        self._added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special = {
            token_id: token.content for token_id, token in self._added.items() if token.special and token.content[1:]
        }

    def prompt(self, messages: Any, template_options: dict[str, Any]) -> dict[str, Any]:
        text = render_chat(self._tokenizer, messages, **template_options)
        ids = self._encode(text)
        present = self._special.keys() & ids  # a few, of perhaps a thousand
        if self._marked(messages, template_options, present) != self._marked(messages, template_options):
            messages, template_options = self._marked(messages, template_options, self._special)
            marked = render_chat(self._tokenizer, messages, **template_options)
            text, ids = marked.replace(self._mark, ""), self._encode_marked(marked)
        return {"prompt": text, "prompt_token_ids": ids}

    def _marked(self, messages: Any, options: dict[str, Any], special_ids: Collection[int] = ()) -> tuple[Any, Any]:
        def mark(value: Any) -> Any:
            for token_id in special_ids if isinstance(value, str) else ():
                value = value.replace(self._special[token_id], self._with_mark(self._special[token_id]))
            return value

        def mark_fields(item: Any) -> Any:
            return {key: mark(value) for key, value in item.items()} if isinstance(item, dict) else mark(item)

        if isinstance(documents := options.get("documents"), list | tuple):
            options = options | {"documents": [mark_fields(one) for one in documents]}
        return [one if one["role"] in _OWN_ROLES else mark_fields(_joined(one)) for one in messages], options

    def _with_mark(self, token: str) -> str:
        return token[0] + self._mark + token[1:]

    def _encode_marked(self, text: str) -> list[int]:
        tokenizer, original_ids = self._unmarking
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=False)
        ids = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token_id = original_ids.get(token_id, token_id)
            if (token := self._special.get(token_id)) and self._with_mark(token) in text[start:end]:
                # A Unigram vocabulary has its special tokens among its ordinary pieces too.
                ids += [piece.id for part in (token[0], token[1:]) for piece in tokenizer.model.tokenize(part)]
            else:
                ids.append(token_id)
        return ids

    @functools.cached_property
    def _unmarking(self) -> tuple[Tokenizer, dict[Any, int]]:
        """The second tokenizer, and for the id of each of its added tokens, the first one's."""
        original = self._tokenizer.backend_tokenizer
        tokenizer = Tokenizer(original.model)
        steps = [normalizers.Replace(self._mark, ""), original.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        tokenizer.pre_tokenizer = original.pre_tokenizer
        tokenizer.add_tokens([_found_before_unmarking(x) if x.special else x for x in self._added.values()])
        return tokenizer, {tokenizer.token_to_id(token.content): token_id for token_id, token in self._added.items()}


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    """A token's text can span parts."""
    parts = message.get("content")
    return message | {"content": "".join(part["text"] for part in parts)} if isinstance(parts, list) else message


def _found_before_unmarking(token: AddedToken) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, normalized=False, **flags)
