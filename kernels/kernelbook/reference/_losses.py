"""References for the losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        target.reshape(-1).long(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.reshape(target.shape) if reduction == "none" else loss


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return cross_entropy(F.linear(hidden, weight), target, **options)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight).reshape(-1, len(weight))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    log_p = torch.log_softmax(logits / temperature, dim=-1)
    labels = target.reshape(-1).long()
    logprobs = -F.nll_loss(log_p, labels, ignore_index=ignore_index, reduction="none")
    entropy = -(log_p.exp() * log_p).sum(dim=-1).masked_fill(labels == ignore_index, 0)
    return logprobs.reshape(target.shape), entropy.reshape(target.shape)
