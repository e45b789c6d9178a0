"""Linear layers that share their input, as one node in autograd's graph. cuBLAS multiplies.

    out[i] = x @ weight[i].T + bias[i]          grad_x = the sum of grad[i] @ weight[i]

Left to autograd, each term of that sum is written out, and then added by a kernel that moves 3
elements for each one of x. Here each product adds itself to those before it, and moves 1 more.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelbook.ops._cublas import add_product, plain_product
from kernelbook.runtime import first_order_only


class SharedLinears(torch.autograd.Function):
    """Takes x, and then each layer's weight and bias, all of one dtype. A bias may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        weights, biases = layers[::2], layers[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        # Autograd would not let the caller change a view in place.
        return tuple(F.linear(x, *layer).detach() for layer in zip(weights, biases, strict=True))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (train_x, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        shape = (*grads[0].shape[:-1], weights[0].shape[1])
        grad_x, gradients = grads[0].new_empty(shape) if train_x else None, []
        rows = x.flatten(0, -2) if any(wanted[::2]) else x
        for i, weight in enumerate(weights):
            grad = grads[i].flatten(0, -2)
            if grad_x is not None:
                add_product(grad_x.flatten(0, -2), grad, weight, first=i == 0)
            gradients.append(plain_product(grad.T, rows) if wanted[2 * i] else None)
            gradients.append(grad.sum(0) if wanted[2 * i + 1] else None)
        return grad_x, *gradients
