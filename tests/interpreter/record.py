"""Records a GPU's answer to every case: python -m tests.interpreter.record OUTFILE"""

import argparse
import gzip
import json
import multiprocessing
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from kernelbook.runtime import ON_GPU
from tests.interpreter.cases import CASES
from tests.interpreter.harness import answer, triton

_SECONDS_FOR_A_CASE = 90  # the first includes starting Python
_PROCESSES = multiprocessing.get_context("spawn")


def _serve(pipe):
    while True:
        case = pipe.recv()
        try:
            pipe.send(answer(case))
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            if ON_GPU:
                torch.cuda.synchronize()  # ends this process if the case ruined its CUDA context
            pipe.send({"error": f"{type(error).__name__}: {str(error).strip()[-160:]}"})


def _work_through(waiting, answers, progress):
    """Feeds one process, and replaces it whenever a case kills it or never ends."""
    while not waiting.empty():
        pipe, far_end = _PROCESSES.Pipe()
        process = _PROCESSES.Process(target=_serve, args=(far_end,), daemon=True)
        process.start()
        far_end.close()
        try:
            while True:
                case = waiting.get_nowait()
                progress.update()
                pipe.send(case)
                if not pipe.poll(_SECONDS_FOR_A_CASE):
                    raise TimeoutError
                answers[case] = pipe.recv()
        except queue.Empty:
            pass
        except (EOFError, OSError) as error:
            answers[case] = {"error": f"crash: {type(error).__name__}"}
        finally:
            process.kill()


def record(cases, path, workers):
    waiting, answers = queue.SimpleQueue(), {}
    for case in cases:
        waiting.put(case)
    with tqdm(total=len(cases), mininterval=10) as progress, ThreadPoolExecutor(workers) as pool:
        jobs = [pool.submit(_work_through, waiting, answers, progress) for _ in range(workers)]
        for job in jobs:
            job.result()
    document = {
        "device": torch.cuda.get_device_name() if ON_GPU else "interpreter",
        "torch": torch.__version__,
        "triton": triton.__version__,
        "answers": {case.key: answers[case] for case in cases},
    }
    path.write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))
    refused = sum("error" in result for result in answers.values())
    print(f"{document['device']}: {len(cases) - refused} answers and {refused} errors, in {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outfile", type=Path)
    parser.add_argument("--workers", type=int, default=min(16, len(os.sched_getaffinity(0))))
    arguments = parser.parse_args()
    record(CASES, arguments.outfile, arguments.workers)
