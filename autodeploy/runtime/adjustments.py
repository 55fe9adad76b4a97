"""Penalties, logit biases and min_tokens, as device tables that exist only once a request has used one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.sampling import Draw
from autodeploy.runtime.params import MAX_BIASES, MAX_STOPS
from autodeploy.runtime.scheduler import Sequence
from autodeploy.runtime.transfer import upload

_EDITS = MAX_BIASES + 2 * MAX_STOPS
_MAX_MARK = 2**15 - 3
_NEUTRAL = (1, 0, 0, 0)


def needs_adjusting(sequence: Sequence) -> bool:
    params = sequence.request.params
    return bool(params.has_penalties or params.logit_bias or (params.min_tokens and sequence.request.stop_ids))


class Adjustments:
    """The tables of `adjust_logits`. A row with neutral factors is left as it is, whatever its marks and edits hold."""

    @staticmethod
    def nbytes(num_rows: int, width: int) -> int:
        return num_rows * (2 * width + 12 * _EDITS)

    def __init__(self, adjust: Callable[..., Tensor], num_rows: int, width: int, device: torch.device) -> None:
        self._adjust, self._device = adjust, device
        self._marks = torch.zeros(num_rows, width, dtype=torch.int16, device=device)
        self._edits = torch.zeros(num_rows, 3, _EDITS, device=device)
        self._factors_host = np.full((num_rows, len(_NEUTRAL)), _NEUTRAL, np.float32)
        self._factors = torch.empty(self._factors_host.shape, device=device)

    def seat(self, seated: list[tuple[int, Sequence]]) -> None:
        """It must see every sequence that is given a row."""
        edits = {row: self._edits_of(sequence) for row, sequence in seated}
        for row, (request, _) in seated:
            params = request.params
            penalties = (params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0)
            self._factors_host[row] = *penalties, len(edits[row])
        self._factors.copy_(upload(self._factors_host, self._device))
        if edits := {row: own for row, own in edits.items() if own}:
            table = np.zeros((len(edits), 3, max(map(len, edits.values()))), np.float32)
            for line, own in zip(table, edits.values(), strict=True):
                line.T[: len(own)] = own
            self._edits[upload(np.array(list(edits)), self._device), :, : table.shape[2]] = upload(table, self._device)
        if penalised := {row: sequence for row, sequence in seated if sequence.request.params.has_penalties}:
            self._mark(penalised)

    def _edits_of(self, sequence: Sequence) -> list[tuple[int, float, float]]:
        request, params, width = sequence.request, sequence.request.params, self._marks.shape[1]
        edits = [(token, bias, np.inf) for token, bias in (params.logit_bias or {}).items()]
        if params.min_tokens:
            edits += [(token, -np.inf, len(request.prompt) + params.min_tokens - 1) for token in request.stop_ids]
        return [edit for edit in edits if edit[0] < width][:_EDITS]

    def _mark(self, sequences: dict[int, Sequence]) -> None:
        width, marks = self._marks.shape[1], self._marks.view(-1)
        prompts = [row * width + one.request.prompt.astype(np.int64) for row, one in sequences.items()]
        known = np.concatenate([one.request.prompt for one in sequences.values()]) < width
        self._marks.index_fill_(0, upload(np.array(list(sequences)), self._device), 0)
        marks.index_fill_(0, upload(np.concatenate(prompts)[known], self._device), 1)
        # A sequence that was preempted comes back with tokens of its own.
        if generated := [row * width + token for row, one in sequences.items() for token in one.completion.tokens]:
            places, counts = np.unique(generated, return_counts=True)
            values = np.minimum(2 * counts, _MAX_MARK).astype(np.int16)
            marks[upload(places, self._device)] = upload(values, self._device)

    def apply(self, logits: Tensor, draws: Tensor) -> Tensor:
        return self._adjust(logits, draws, self._marks, self._factors, self._edits)

    def count(self, tokens: Tensor, draws: Tensor) -> None:
        place = (draws[:, Draw.ROW].long(), tokens.clamp(min=0))
        self._marks[place] = self._marks[place].clamp(max=_MAX_MARK) + 2
