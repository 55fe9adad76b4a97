"""Loads tokenizers and applies chat templates."""

from os import PathLike
from pathlib import Path
from typing import Any

from autodeploy.errors import ModelLoadError, OptionError, first_line
from autodeploy.frontend.hub import bound_hub_timeouts, local_folder
from autodeploy.frontend.info import ModelSource
from autodeploy.weights.checkpoint import read_json

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")


def has_tokenizer(folder: Path) -> bool:
    """transformers builds an empty tokenizer for a folder with none, which would turn every prompt into nothing."""
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def choose_tokenizer(source: ModelSource, given: Any) -> Any:
    """The user's tokenizer, as an object, id or folder, or else the model's own. None if it has none."""
    if isinstance(given, str | PathLike):
        given = load_tokenizer(given, source.trust_remote_code)
    elif given is None:
        folder = source.folder or local_folder(getattr(source.model, "name_or_path", ""))
        if folder is None or not has_tokenizer(folder):
            return None
        given = load_tokenizer(folder, source.trust_remote_code)
    if not hasattr(given, "backend_tokenizer"):
        raise OptionError(
            f"{type(given).__name__} is not a transformers tokenizer backed by the tokenizers library. "
            "Give one that is as `tokenizer`, or set skip_tokenizer_init and pass token ids."
        )
    return given


def load_tokenizer(name: str | PathLike[str], trust_remote_code: bool, kind: str = "AutoTokenizer") -> Any:
    """`kind` is a class of transformers. Importing AutoTokenizer, which only chooses one, takes seconds."""
    import transformers

    if Path(name).is_dir() and not has_tokenizer(Path(name)):
        raise ModelLoadError(f"{name} holds no tokenizer. Give another as `tokenizer`, or set skip_tokenizer_init.")
    bound_hub_timeouts()
    try:
        tokenizer = getattr(transformers, kind).from_pretrained(name, trust_remote_code=trust_remote_code)
        if not tokenizer.chat_template and (file := Path(name) / "chat_template.json").is_file():
            tokenizer.chat_template = read_json(file).get("chat_template")  # a multimodal model's processor keeps it
        return tokenizer
    except Exception as error:
        raise ModelLoadError(
            f"Cannot load a tokenizer from {name}: {first_line(error).rstrip('.')}. "
            "Give another as `tokenizer`, or set skip_tokenizer_init and pass token ids."
        ) from error


def kind_of(tokenizer: Any) -> str:
    """What `load_tokenizer` can load it again with."""
    import transformers

    name = type(tokenizer).__name__
    return name if getattr(transformers, name, None) is type(tokenizer) else "AutoTokenizer"


def encodes_with_backend_alone(tokenizer: Any) -> bool:
    """Whether its class adds no Python of its own to encoding."""
    from transformers import TokenizersBackend

    methods = ("encode", "_encode_plus")
    return all(getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name) for name in methods)


def render_chat(tokenizer: Any, messages: Any, **template_options: Any) -> str:
    """The prompt for the assistant's next turn. It has its special tokens already: encode it without adding any."""
    if not (template_options.get("chat_template") or tokenizer.chat_template):
        raise OptionError("This model has no chat template. Use generate() with plain text, or pass chat_template.")
    if not isinstance(messages, list | tuple) or not messages:
        raise OptionError("A conversation is a list of messages such as {'role': 'user', 'content': 'Hi'}.")
    plain = [_as_text(message) for message in messages]
    template_options.setdefault("add_generation_prompt", not template_options.get("continue_final_message"))
    try:
        return tokenizer.apply_chat_template(plain, tokenize=False, **template_options)
    except Exception as error:
        raise OptionError(f"The chat template rejects this conversation: {first_line(error)}") from error


def _as_text(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise OptionError(f"A message is a dict with a role and content, not {message!r:.80}.")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if not isinstance(content, list) or not all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        raise OptionError("A message's content must be text, or a list of {'type': 'text', 'text': ...} parts.")
    return message | {"content": "".join(part["text"] for part in content)}
