"""What a request's output must match, and its translation into llguidance's Lark."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import OptionError, first_line
from autodeploy.extras import require_extra
from autodeploy.validation import flag, require_known

MAX_GRAMMAR_BYTES = 2**17
# Compiling takes time with the square of these two, and a long chain of references overflows llguidance's stack.
MAX_REGEX_LENGTH = 8192
MAX_KEYS = 1024
MAX_REFERENCE_DEPTH = 1200
_WIDEST = 2**63 - 1024  # the last float64 that llguidance can take for an integer
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
# A small model that may write any amount of white space often writes nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,32}"}


@dataclass(kw_only=True)
class GuidedDecodingParams:
    """Set exactly one field. docs/api.md describes each."""

    json: Any = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __new__(cls, **options: Any) -> "GuidedDecodingParams":
        require_known("guided_decoding field", options, cls)
        return super().__new__(cls)

    def as_lark(self) -> str:
        """A whole grammar. Raises `OptionError`."""
        expression = self.as_expression()
        return within_limit(f"start: {expression}") if self.grammar is None else _lark(self.grammar)

    def as_expression(self) -> str:
        """The right side of a Lark rule."""
        require_known("guided_decoding field", vars(self), self)
        require_extra("guided", "Structured output", "llguidance")
        flag("json_object", self.json_object)
        names = [field.name for field in dataclasses.fields(self)]
        if sum(getattr(self, name) is not None for name in names) - (not self.json_object) != 1:
            raise OptionError(f"guided_decoding must set exactly one of: {', '.join(names)}.")
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                raise OptionError(f"choice must be a list of at least one string, not {self.choice!r:.60}.")
            choices = " | ".join(literal(_text("Each choice", one)) for one in self.choice)
            return f"%lark {{\nstart: CHOICE\nCHOICE: {choices}\n}}"  # one lexeme: the parser holds only 2,000
        if self.regex is not None:
            from llguidance import regex_to_lark

            return f"/{regex_to_lark(_short(_text('regex', self.regex)), 'd')}/"
        if self.grammar is not None:
            return f"%lark {{\n{_lark(self.grammar)}\n}}"
        return _json_expression({"type": "object"} if self.json_object else self.json)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def within_limit(text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise OptionError("The schema or grammar is not valid Unicode.") from None
    if size > MAX_GRAMMAR_BYTES:
        raise OptionError(f"The schema or grammar has {size:,} bytes. The limit is {MAX_GRAMMAR_BYTES:,}.")
    return text


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{name} must be a string, not {value!r:.60}.")
    return within_limit(value)


def _short(regex: str) -> str:
    if len(regex) > MAX_REGEX_LENGTH:
        raise OptionError(f"A regex has {len(regex):,} characters. The limit is {MAX_REGEX_LENGTH:,}.")
    return regex


def _lark(grammar: Any) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    text = _text("grammar", grammar)
    try:
        return any_to_lark(text)
    except Exception as error:
        raise OptionError(f"The grammar is neither Lark nor GBNF: {first_line(error):.200}") from None


def _json_expression(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        schema = json.loads(within_limit(schema)) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise OptionError(f"A JSON schema is a dict, its text or a pydantic model, not {schema!r:.60}.")
        if "x-guidance" in schema:
            raise OptionError("A schema cannot set x-guidance, whose options can leave keywords unenforced.")
        whole = {**schema, "x-guidance": _JSON_OPTIONS}
        text = within_limit(json.dumps(whole, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    except OptionError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"The schema is not JSON: {first_line(error)}") from None
    _vet(own := json.loads(text))
    return f"%json {json.dumps(own, ensure_ascii=False, separators=(',', ':'))}"


def _keep_integers_exact(node: dict[str, Any]) -> None:
    """llguidance reads every number as a float64. A bound moves inwards, and a value is refused."""
    for key, inwards in _BOUNDS.items():
        if type(bound := node.get(key)) is int and 2**53 < abs(bound) < 2**1023:
            bound = max(bound, -_WIDEST) if inwards > 0 else min(bound, _WIDEST)
            near = float(bound)
            outside = near < bound if inwards > 0 else near > bound
            node[key] = int(math.nextafter(near, inwards) if outside else near)
    values = [node.get(key) for key in ("const", "enum", "multipleOf")]
    while values:
        if isinstance(value := values.pop(), dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif type(value) is int and abs(value) > 2**53:
            raise OptionError(f"The schema's {value!r:.40} is beyond 2**53, and would be rounded. Make it a string.")


def _vet(schema: dict[str, Any]) -> None:
    """Refuse what llguidance would get wrong, crash on or take long over."""
    level: list[Any] = [schema]
    depth, targets = 0, set()
    while level:
        for node in (node for node in level if isinstance(node, dict)):
            if len(node) > MAX_KEYS:
                raise OptionError(f"An object in the schema has {len(node):,} keys. The limit is {MAX_KEYS:,}.")
            _keep_integers_exact(node)
            if isinstance(target := node.get("$ref"), str):
                targets.add(target)
            if isinstance(pattern := node.get("pattern"), str):
                _short(pattern)
            if isinstance(patterns := node.get("patternProperties"), dict):
                _short("".join(patterns))
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level, depth = [child for child in children if isinstance(child, dict | list)], depth + 1
    if len(targets) * depth > MAX_REFERENCE_DEPTH:
        raise OptionError(
            f"The schema has {len(targets):,} $ref targets and is {depth} levels deep. "
            f"The limit on their product is {MAX_REFERENCE_DEPTH:,}."
        )
