"""Turns what users pass for an encoder into a checked source."""

import hashlib
import secrets
from typing import Any

import numpy as np

from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import OptionError
from autodeploy.runtime.config import Limits
from autodeploy.runtime.sources import EncoderInput, Source


class Sources:
    def __init__(self, info: EncoderInfo, limits: Limits) -> None:
        self.info, self.max_length, self._limits = info, limits.max_encoder_len, limits

    def of_ids(self, ids: np.ndarray) -> Source:
        if len(ids) > self.max_length:
            option = "max_num_tokens" if self.max_length == self._limits.max_num_tokens else "the cache's size"
            remedy = f", or raise {option}" if self.max_length < self.info.length else ""
            raise OptionError(
                f"The prompt has {len(ids)} tokens, but the encoder takes at most {self.max_length}. "
                f"Shorten the prompt or set truncate_prompt_tokens{remedy}."
            )
        key = hashlib.sha256(ids.tobytes()).digest() if self._limits.reuse_prefixes else secrets.token_bytes(32)
        return Source(ids, len(ids), key)

    def of_features(self, given: Any) -> Source:
        shape = getattr(given.features if isinstance(given, EncoderInput) else given, "shape", None)
        if shape is None or tuple(shape) != self.info.features:
            raise self.wants_features("" if shape is None else f", not {tuple(shape)}")
        given = given if isinstance(given, EncoderInput) else EncoderInput(given)
        return Source(given, self.info.length, given.key)

    def wants_features(self, instead: str = "") -> OptionError:
        return OptionError(
            f"This model's encoder takes audio features of shape {self.info.features}{instead}. "
            "Use `transcribe`, or give them as the prompt {'encoder_input': features}."
        )
