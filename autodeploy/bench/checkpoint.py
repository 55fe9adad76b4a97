"""Writes random-weight checkpoints, and a made-up tokenizer over a whole vocabulary."""

import itertools
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from autodeploy.bench.child import run_in_child
from autodeploy.errors import ModelLoadError

_SPACE = "\u0120"


def made_up_tokenizer(vocab_size: int) -> Any:
    from transformers import PreTrainedTokenizerFast

    letters = string.ascii_lowercase
    words = ("".join(word) for n in (1, 2, 3) for word in itertools.product(_SPACE + letters, *[letters] * n))
    merged = list(itertools.islice(words, max(vocab_size - 256, 0)))
    vocab = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def write_checkpoint(config_folder: Path, folder: Path) -> None:
    """In a process of its own, so that the caller holds nothing on the device afterwards."""
    outcome = run_in_child(_write, config_folder, folder)
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error:
        raise ModelLoadError(f"Cannot write a checkpoint in {folder}: {outcome.error} TMPDIR chooses another place.")


def _write(config_folder: Path, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(config_folder)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    made_up_tokenizer(config.vocab_size).save_pretrained(folder)
