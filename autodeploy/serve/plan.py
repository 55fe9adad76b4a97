"""Decides what a chat reply may hold: the tools on offer, the grammar that enforces the request, and its reader."""

import regex

from autodeploy.runtime.guided import GuidedDecodingParams, literal
from autodeploy.serve.conversation import described
from autodeploy.serve.dialect import COMMON_SYNTAX, Dialect, loosely
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import ChatRequest, Function, NamedTool
from autodeploy.serve.readers import Reader, SyntaxReader
from autodeploy.serve.sampling import guide
from autodeploy.serve.template_reader import TemplateReader

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Plan:
    def __init__(self, dialect: Dialect, body: ChatRequest) -> None:
        self._dialect, self._syntax, choice = dialect, dialect.syntax or COMMON_SYNTAX, body.tool_choice
        self.tools = [] if choice == "none" else body.tools or []
        self._functions = [tool.function for tool in self.tools]
        if len({function.name for function in self._functions}) < len(self.tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if isinstance(choice, NamedTool):
            self._functions = [function for function in self._functions if function.name == choice.function.name]
        self._must_call = choice == "required" or isinstance(choice, NamedTool)
        if self._must_call and not self._functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
        # A model that was not trained to call tools tends to repeat a forced call for ever.
        if (parallel := body.parallel_tool_calls) is None:
            parallel = dialect.knows_tools or not self._must_call
        self.one_call = not parallel or isinstance(choice, NamedTool)
        self._answer, strict = guide(body.response_format), any(function.strict for function in self._functions)
        self.has_grammar = self._must_call or strict or self._answer is not None

        fields = (dialect.response_template or {}).get("fields", {})
        template_finds_calls = dialect.knows_tools and "tool_calls" in fields
        self._by_template = bool(fields) and not self.has_grammar and (template_finds_calls or not self.tools)
        if self.tools and dialect.syntax is None and not (self._must_call or self._by_template):
            remedy = (
                "Drop strict and response_format"
                if template_finds_calls
                else "Start the server with --response-template"
            )
            message = (
                f"This model does not write its calls as JSON. {remedy}, or set tool_choice to 'required' or a tool."
            )
            raise ApiError(400, message, "tool_choice")

    @property
    def needs_special_tokens(self) -> bool:
        """Whether the reader has to see them in the text."""
        syntax = self._syntax
        calls = (syntax.first, syntax.middle, syntax.between or "", syntax.last) if self.tools else ()
        return self._by_template or self._dialect.is_hidden(*calls, *(self._dialect.thought or ()))

    def reader(self, prompt: str) -> Reader:
        dialect = self._dialect
        if self._by_template and dialect.response_template:
            return TemplateReader(dialect.tokenizer, dialect.response_template, prompt, described(self.tools))
        thought, thinking = self._thought(prompt)
        if not thought and not self.tools:
            return Reader()
        return SyntaxReader(thought, thinking, self._syntax, {function.name for function in self._functions})

    def _thought(self, prompt: str) -> tuple[tuple[str, str] | None, bool]:
        """The marks of reasoning, unless the template has closed it already; and whether it has opened it."""
        thought, end = self._dialect.thought, prompt[-256:].rstrip()
        return (None, False) if not thought or end.endswith(thought[1]) else (thought, end.endswith(thought[0]))

    def grammar(self, prompt: str) -> GuidedDecodingParams | None:
        """Reasoning is free, and what follows it is bound."""
        thought, thinking = self._thought(prompt)
        if not self.has_grammar or not (thought or self.tools):
            return self._answer
        rules = {"start": "reply", "TEXT": "/(?s:.*)/"}
        if thought:
            reasoning = self._text_up_to(thought[1], "thought", rules) + r" /\n{0,2}/"
            rules["start"] = f"{reasoning} reply" if thinking else f"({self._literal(thought[0])} {reasoning})? reply"
        replies = [] if self._must_call or not self._answer else [self._answer.as_expression()]
        if self.tools:
            syntax = self._syntax
            rules["call"] = " | ".join(self._call(function) for function in self._functions)
            more = "" if self.one_call or syntax.between is None else f"({self._literal(syntax.between)} call)*"
            calls = f"call {more} {self._literal(syntax.last)}"
            if self._must_call or self._answer:
                replies.append(f"{self._literal(syntax.first)} {calls}")
            else:
                replies += ["TEXT", f"{self._text_up_to(syntax.first, 'preface', rules)} {calls}"]
        rules["reply"] = " | ".join(replies)
        return GuidedDecodingParams(grammar="\n".join(f"{name}: {rule}" for name, rule in rules.items()))

    def _call(self, function: Function) -> str:
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        if schema["type"] != "object":
            raise ApiError(400, f"The parameters of {function.name} must have the type 'object'.", "tools")
        arguments = GuidedDecodingParams(json=schema).as_expression()
        return f"{self._literal(function.name + self._syntax.middle)} {arguments}"

    def _split(self, text: str) -> list[str]:
        marks = sorted((mark for mark in self._dialect.marks if mark in text), key=len, reverse=True)
        return [part for part in regex.split(f"({'|'.join(map(regex.escape, marks)) or '(?!)'})", text) if part]

    def _literal(self, text: str) -> str:
        marks = self._dialect.marks
        return " ".join(f"<[{marks[part]}]>" if part in marks else literal(part) for part in self._split(text))

    def _text_up_to(self, end: str, name: str, rules: dict[str, str]) -> str:
        """Any text, and then `end`. It may add a rule called `name`."""
        trigger = self._split(end)[0]
        if trigger in self._dialect.marks:
            return f"TEXT {self._literal(end)}"
        rules[f"{name}[lazy]"] = f"TEXT /{loosely(trigger)}/"
        return f"{name} {self._literal(end.removeprefix(trigger.rstrip()))}"
