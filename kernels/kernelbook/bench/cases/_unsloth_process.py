"""A script that times Unsloth on the job in a folder. Unsloth must be its first large import."""

import gc
import importlib
import sys
import time
from pathlib import Path

_WARM_UPS, _FEWEST_STEPS, _SECONDS = 3, 7, 2.0


def main(folder: Path) -> None:
    unsloth = importlib.import_module("unsloth").FastLanguageModel
    import torch

    job = torch.load(folder / "job.pt")
    ids = job["batch"]["input_ids"]
    # Its own kind of checkpointing moves activations to the host, and is slower than the usual.
    options = {"max_seq_length": ids.shape[1], "use_gradient_checkpointing": job["nf4"]}
    model, _ = unsloth.from_pretrained(
        str(folder / "model"), dtype=torch.bfloat16, load_in_4bit=job["nf4"], **options
    )
    model = unsloth.get_peft_model(model, **job["lora"], **options)
    unsloth.for_training(model, use_gradient_checkpointing=job["nf4"])
    for name, values in job["adapters"].items():
        model.get_parameter(name).data = values
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)

    def step() -> tuple[torch.Tensor, ...]:
        with torch.autocast(ids.device.type, torch.bfloat16):  # as its trainer does
            loss = model(**job["batch"], use_cache=False).loss
        loss.backward()
        optimizer.step()
        gradients = [model.get_parameter(name).grad for name in job["checked"]]
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return loss.detach().bfloat16(), *gradients

    for _ in range(_WARM_UPS):
        step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = step()
    peak_bytes = torch.cuda.max_memory_allocated() - before

    samples_ms: list[float] = []
    while len(samples_ms) < _FEWEST_STEPS or sum(samples_ms) < _SECONDS * 1e3:
        began = time.perf_counter()
        step()
        samples_ms.append((time.perf_counter() - began) * 1e3)
    measured = {"result": result, "samples_ms": samples_ms, "peak_bytes": peak_bytes}
    torch.save(measured, folder / "measured.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
