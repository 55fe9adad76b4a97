"""Keeps a model's tokenizer in the compile cache. Importing transformers' own takes longer than the rest of a start."""

import functools
import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from autodeploy.compile.cache import cache_folder, store
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.tokenizer import choose_tokenizer, encodes_with_backend_alone, kind_of, load_tokenizer

_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken")


class SavedTokenizer:
    """What generating needs of a transformers tokenizer. Once the whole one is loaded, it defers to that."""

    def __init__(self, saved: str, folder: Path) -> None:
        header, backend = saved.split("\n", 1)
        self._backend, self._folder = Tokenizer.from_str(backend), folder
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id, self._backend.encode_special_tokens, self._kind = json.loads(header)

    @functools.cached_property
    def whole(self) -> Any:
        return load_tokenizer(self._folder, False, self._kind)

    @property
    def backend_tokenizer(self) -> Tokenizer:
        return self.whole.backend_tokenizer if "whole" in vars(self) else self._backend

    def encode(self, text: str, add_special_tokens: bool, verbose: bool) -> list[int]:
        if "whole" in vars(self):
            return self.whole.encode(text, add_special_tokens=add_special_tokens, verbose=verbose)
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def find_tokenizer(source: ModelSource, given: Any, use_cache: bool) -> Any:
    """`choose_tokenizer`'s result, or a `SavedTokenizer` in its place."""
    load = functools.partial(choose_tokenizer, source, given)
    if not use_cache or given is not None or source.folder is None or source.trust_remote_code:
        return load()
    path = cache_folder() / f"{_key(source.folder)}.tokenizer"
    with suppress(Exception):
        return SavedTokenizer(path.read_text("utf-8"), source.folder)
    if (tokenizer := load()) is not None and encodes_with_backend_alone(tokenizer):
        header = json.dumps([tokenizer.eos_token_id, tokenizer.split_special_tokens, kind_of(tokenizer)])
        store(path, lambda file: file.write_text(f"{header}\n{tokenizer.backend_tokenizer.to_str()}", "utf-8"))
    return tokenizer


def _key(folder: Path) -> str:
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
    for file in sorted(file for pattern in _FILES for file in folder.glob(pattern)):
        with suppress(OSError), file.open("rb") as stream:
            digest.update(file.name.encode(errors="replace") + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]
