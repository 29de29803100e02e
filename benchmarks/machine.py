"""What this machine can do, for the benchmarks to compare themselves with."""

import gc
import time
from collections.abc import Callable

import torch


def seconds(work: Callable[[], object], device: str | torch.device = "cpu", repeats: int = 1) -> float:
    """The best wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        _wait(device)
        start = time.perf_counter()
        work()
        _wait(device)
        times.append(time.perf_counter() - start)
    return min(times)


def matmul_rate(device: str | torch.device = "cpu", size: int | None = None) -> float:
    """FLOP/s of a large matrix product on random data: fp32 on a CPU, bf16 on a GPU."""
    on_gpu = torch.device(device).type == "cuda"
    size, dtype = (size or 8192, torch.bfloat16) if on_gpu else (size or 2048, torch.float32)
    left, right, out = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    return 2 * size**3 / seconds(lambda: torch.mm(left, right, out=out), device, repeats=10)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _wait(device: str | torch.device) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
