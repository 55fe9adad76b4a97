"""What the server knows of a model's way of chatting. All of it comes from the tokenizer and its templates."""

import inspect
from typing import Any

import jinja2.meta
import regex

from autodeploy.serve.probing import probe_calls


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, template = tokenizer, tokenizer.chat_template
        self._source = "".join(template.values()) if isinstance(template, dict) else template
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self.options = _variables(self._source) - reserved
        self.knows_developer = bool(regex.search("[\"']developer[\"']", self._source))
        self.response_template: dict[str, Any] | None = getattr(tokenizer, "response_template", None)
        self.marks = {  # llguidance never matches these tokens by their text
            added.content: token
            for token, added in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        }
        self._special = {added.content for added in tokenizer.added_tokens_decoder.values() if added.special}
        self.thought = self._find_thought()
        """What opens and closes reasoning."""
        self.calls = probe_calls(tokenizer)

    def is_hidden(self, *texts: str) -> bool:
        """Whether skipping special tokens would take anything out of `texts`."""
        return any(token in text for text in texts for token in self._special)

    def _find_thought(self) -> tuple[str, str] | None:
        field = (self.response_template or {}).get("fields", {}).get("thinking", {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field["open"].strip(), field["close"].strip()
        match = regex.search(r"</(\w+:)?think(ing)?>|\[/THINK\]", self._source)
        return match and (match[0].replace("/", ""), match[0])


def _variables(template: str) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    plain = regex.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # a tag of transformers' own
    try:
        return jinja2.meta.find_undeclared_variables(environment.parse(plain))
    except jinja2.TemplateError:  # it may use a filter or tag that only transformers has
        return set(regex.findall(r"\w+", template))
