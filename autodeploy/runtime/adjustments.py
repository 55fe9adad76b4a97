"""Penalties, logit biases and min_tokens, as device tables that exist only once a request has used one."""

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.sampling import Draw
from autodeploy.runtime.params import MAX_BIASES, MAX_STOPS
from autodeploy.runtime.scheduler import Sequence
from autodeploy.runtime.transfer import upload

_EDITS = MAX_BIASES + 2 * MAX_STOPS
_MAX_MARK = 2**15 - 3


def needs_adjusting(sequence: Sequence) -> bool:
    params = sequence.request.params
    return bool(params.has_penalties or params.logit_bias or (params.min_tokens and sequence.request.stop_ids))


class Adjustments:
    """The scratch row is neutral, and serves every line that has no adjustments of its own."""

    @staticmethod
    def nbytes(num_rows: int, width: int) -> int:
        return num_rows * (2 * width + 12 * _EDITS)

    def __init__(self, num_rows: int, width: int, device: torch.device) -> None:
        self._device = device
        self.active = torch.zeros(num_rows, dtype=torch.bool, device=device)
        self._marks = torch.zeros(num_rows, width, dtype=torch.int16, device=device)  # 2 * generated + in the prompt
        self._penalties = torch.zeros(num_rows, 3, device=device)  # repetition, presence, frequency
        self._penalties[:, 0] = 1
        self._edits = torch.zeros(num_rows, 3, _EDITS, device=device)  # token, addend, position at which it ends

    def seat(self, row: int, sequence: Sequence) -> None:
        request, params, width = sequence.request, sequence.request.params, self._marks.shape[1]
        edits = [(token, bias, np.inf) for token, bias in (params.logit_bias or {}).items()]
        if params.min_tokens:
            edits += [(token, -np.inf, len(request.prompt) + params.min_tokens - 1) for token in request.stop_ids]
        table = np.zeros((3, _EDITS), np.float32)
        edits = [edit for edit in edits if edit[0] < width][:_EDITS]
        table[:, : len(edits)] = np.reshape(edits, (-1, 3)).T
        marks = np.zeros(width, np.int16)
        generated, counts = np.unique(np.array(sequence.completion.tokens, np.int64), return_counts=True)
        marks[request.prompt[request.prompt < width]] = 1
        marks[generated] = np.minimum(2 * counts, _MAX_MARK)
        factors = (params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0)
        penalties = np.array(factors, np.float32)
        for destination, values in ((self._edits, table), (self._marks, marks), (self._penalties, penalties)):
            destination[row] = upload(values, self._device)

    def apply(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Adjusted float32 logits. The repetition penalty counts the prompt, and the other two do not."""
        rows = self._rows(draws)
        marks, logits = self._marks[rows], logits.float()
        repetition, presence, frequency = self._penalties[rows, :, None].unbind(1)
        logits = logits * torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(marks == 0, 1)
        logits.addcmul_(marks > 1, presence, value=-1).addcmul_(marks >> 1, frequency, value=-1)
        tokens, addends, ends = self._edits[rows].unbind(1)
        return logits.scatter_add_(1, tokens.long(), addends.where(draws[:, Draw.POSITION, None] < ends, 0))

    def count(self, tokens: Tensor, draws: Tensor) -> None:
        place = (self._rows(draws), tokens.clamp(min=0))
        self._marks[place] = self._marks[place].clamp(max=_MAX_MARK) + 2

    def _rows(self, draws: Tensor) -> Tensor:
        rows = draws[:, Draw.ROW].long()
        return rows * self.active[rows]
