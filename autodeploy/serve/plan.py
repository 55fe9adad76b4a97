"""Decides what a chat reply may hold: the tools on offer, the grammar that enforces the request, and its reader."""

import regex

from autodeploy.runtime.guided import GuidedDecodingParams, literal
from autodeploy.serve.conversation import described
from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import ChatRequest, Function, NamedTool
from autodeploy.serve.readers import GAP, Reader, SyntaxReader
from autodeploy.serve.sampling import guide
from autodeploy.serve.syntax import COMMON_SYNTAX, loosely
from autodeploy.serve.template_reader import TemplateReader

_NEEDS_TEMPLATE = "Start the server with --response-template"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Plan:
    def __init__(self, dialect: Dialect, body: ChatRequest) -> None:
        self._dialect, self._syntax, choice = dialect, dialect.calls.syntax or COMMON_SYNTAX, body.tool_choice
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
            parallel = dialect.calls.native or not self._must_call
        self.one_call = not parallel or isinstance(choice, NamedTool)
        self._answer, strict = guide(body.response_format), any(function.strict for function in self._functions)
        self._verbatim = bool(body.response_format and body.response_format.type in ("regex", "choice"))
        final = body.messages[-1].content or ""
        final = final if isinstance(final, str) else "".join(part.text for part in final)
        self._continued = final if body.continue_final_message else ""
        self.has_grammar = self._must_call or strict or self._answer is not None

        fields, calls = (dialect.response_template or {}).get("fields", {}), dialect.calls
        template_finds_calls = calls.native and "tool_calls" in fields
        self._by_template = bool(fields) and not self.has_grammar and (template_finds_calls or not self.tools)
        self._by_tags = bool(self.tools and calls.tagged) and not self.has_grammar
        if self.tools and not (calls.syntax or self._must_call or self._by_template or self._by_tags):
            remedy = "Drop strict and response_format" if template_finds_calls or calls.tagged else _NEEDS_TEMPLATE
            raise ApiError(
                400, f"This model's calls are not JSON. {remedy}, or force a call with tool_choice.", "tools"
            )

    @property
    def needs_special_tokens(self) -> bool:
        """Whether the reader has to see them in the text."""
        syntax = self._syntax
        calls = (syntax.first, syntax.middle, syntax.between or "", syntax.last) if self.tools else ()
        return self._by_template or self._by_tags or self._dialect.is_hidden(*calls, *(self._dialect.thought or ()))

    def reader(self, prompt: str) -> Reader:
        dialect = self._dialect
        if self._by_template and dialect.response_template:
            return TemplateReader(dialect.tokenizer, dialect.response_template, prompt, described(self.tools))
        thought, thinking = self._thought(prompt)
        if self._by_tags:
            fields = {"tool_calls": dialect.calls.tagged, "content": {}}
            fields |= {"thinking": {"open": thought[0], "close": thought[1]}} if thought else {}
            template, opened = {"start_anchor": "\0", "fields": fields}, thought[0] if thought and thinking else ""
            return TemplateReader(dialect.tokenizer, template, opened, described(self.tools))
        if not thought and not self.tools:
            return Reader()
        return SyntaxReader(
            thought, thinking, self._syntax, {function.name for function in self._functions}, self._verbatim
        )

    def _thought(self, prompt: str) -> tuple[tuple[str, str] | None, bool]:
        """The marks of reasoning, unless the template has closed it already; and whether it has opened it."""
        thought, end = self._dialect.thought, prompt[-256:].rstrip()
        if thought and (begun := self._continued.strip()):
            is_open = begun.rfind(thought[0]) > begun.rfind(thought[1])
            return thought if is_open else None, is_open
        return (None, False) if not thought or end.endswith(thought[1]) else (thought, end.endswith(thought[0]))

    def grammar(self, prompt: str) -> GuidedDecodingParams | None:
        """Reasoning is free, and what follows it is bound."""
        thought, thinking = self._thought(prompt)
        if not self.has_grammar or not (thought or self.tools):
            return self._answer
        rules = {"start": "reply"}
        if thought:
            reasoning = self._text_up_to(thought[1], "thought", rules) + (
                f" {literal(GAP)}" if self._verbatim else r" /\n{0,2}/"
            )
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
                replies += ["PREFACE", f"{self._text_up_to(syntax.first, 'preface', rules)} {calls}"]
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
        """Any text, and then `end`. It adds that text to `rules` as `name` in capitals."""
        trigger = self._split(end := end.lstrip())[0]
        if trigger in self._dialect.marks:
            # A reader would take the mark for real also if it were spelled with ordinary tokens.
            rules[name.upper()] = f"/(?s:.*)/ & ~/(?s:.*){loosely(trigger)}(?s:.*)/"
            return f"{name.upper()} {self._literal(end)}"
        rules[name.upper()] = "/(?s:.*)/"
        rules[f"{name}[lazy]"] = f"{name.upper()} /{loosely(trigger)}/"
        return f"{name} {self._literal(end.removeprefix(trigger.rstrip()))}"
