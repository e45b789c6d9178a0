"""Trains under DDP and FSDP2 in two processes on the CPU, and compares with one stock model."""

import copy
import sys

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from kernelbook import hf
from tests.hf.models import assert_same, counting_launches, is_unread, labelled, tiny, tokens

EVERY_KERNEL = {"rms_norm_backward", "rope", "swiglu_again", "grad_kv", "scale"}
WITH_LORA = EVERY_KERNEL - {"swiglu_again"} | {"adapter", "adapter_backward"}


def _ddp(model):
    hf.patch(model)
    return DistributedDataParallel(model)


def _ddp_as_trainer_makes_it(model):
    hf.patch(model)
    return DistributedDataParallel(model, find_unused_parameters=True)


def _shard(model, modules):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*modules, model]:
        fully_shard(module, mesh=mesh)
    return model


def _fsdp_after_patching(model):
    hf.patch(model)
    return _shard(model, model.model.layers)


def _fsdp_before_patching(model):
    hf.patch(_shard(model, [*model.model.layers, model.lm_head]))
    return model


def _two_steps(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for reads_logits in (False, True):
        output = model(**labelled(ids))
        assert reads_logits or type(output.logits) is torch.Tensor or is_unread(output.logits)
        (output.logits.square().mean() if reads_logits else output.loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return dict(enumerate(parameter.detach() for parameter in whole))


def _run(rank, meeting_place, cases, ids):
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    for wrap, stock in cases:
        with counting_launches() as counts:
            actual = _two_steps(wrap(copy.deepcopy(stock)), ids[rank : rank + 1])
        assert set(counts) >= (WITH_LORA if hasattr(stock, "peft_config") else EVERY_KERNEL), counts
        assert_same(actual, _two_steps(copy.deepcopy(stock), ids))
        print(f"{wrap.__name__} {rank}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = [(_ddp, tiny("Qwen2")), (_fsdp_after_patching, tiny("Qwen2"))]
    cases += [(_fsdp_before_patching, tiny()), (_ddp_as_trainer_makes_it, tiny())]
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.inject_adapter_in_model(lora, tiny())
    cases += [(_ddp, adapted), (_fsdp_after_patching, adapted)]
    # Forking saves each process from importing everything again.
    arguments = (sys.argv[1], cases, tokens())
    torch.multiprocessing.start_processes(_run, arguments, nprocs=2, start_method="fork")
