"""What some requests ask of their logits besides a draw: penalties and biases before it, and logprobs after it."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import define_op
from autodeploy.custom_ops.sampling import Draw


@define_op(lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32))
def adjust_logits(logits: Tensor, draws: Tensor, marks: Tensor, factors: Tensor, edits: Tensor) -> Tensor:
    """Logits in float32. The repetition penalty counts the prompt, and the other two do not. For each row:

    marks: (tokens,) int16, twice the times that a token was generated, or 1 if it is only in the prompt
    factors: the repetition, presence and frequency penalties, and how many edits there are
    edits: (3, room), each a token, an addend, and the position at which it ends
    """
    rows = draws[:, Draw.ROW].long()
    marks, logits = marks[rows], logits.float()
    repetition, presence, frequency, count = factors[rows, :, None].unbind(1)
    logits = logits * torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(marks == 0, 1)
    logits.addcmul_(marks > 1, presence, value=-1).addcmul_(marks >> 1, frequency, value=-1)
    tokens, addends, ends = edits[rows].unbind(1)
    live = (torch.arange(edits.shape[2], device=edits.device) < count) & (draws[:, Draw.POSITION, None] < ends)
    return logits.scatter_add_(1, tokens.long(), addends.where(live, 0))


@define_op(lambda logits, draws, tokens, top: logits.new_empty((len(logits), 2 + 2 * top), dtype=torch.float32))
def score_logits(logits: Tensor, draws: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each line: the logprob and rank of its target or else its token, the `top` likeliest ids, and their logprobs.

    A target that the model cannot generate has the logprob -inf.
    """
    targets, width = draws[:, Draw.TARGET].long(), logits.shape[1]
    tokens = targets.where(targets >= 0, tokens)[:, None]
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens.clamp(0, width - 1)).masked_fill(tokens >= width, -torch.inf)
    rank = (logprobs > own).sum(-1, keepdim=True, dtype=torch.int32) + 1
    values, ids = logprobs.topk(top)
    return torch.cat((own, rank.float(), ids.float(), values), 1)
