"""Times cuBLAS and PyTorch's 4-bit kernel on a few shapes, and prints the times as CSV.

The columns are those of `nibble bench kernels`. Compare the times with those recorded for the
same kernels, to learn whether this GPU is as fast as the one on which the peers were measured.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

SHAPES = {"flash_o": (5120, 2048), "flash_q_b": (768, 5120), "cmda_o": (12288, 12288)}  # K, N
GROUP = 128
INNER_K_TILES = 8
ROTATED_BYTES = 300e6  # Six times an H100's L2 cache, so that weights always come from memory.
REST_SECONDS = 0.06
MIN_CALLS = 4  # In one graph, to spread the cost of launching it.
MIN_REPLAYS = 7
MIN_MILLISECONDS = 20
PASSES = 2
CHECKED_ROWS = 512
TOLERANCE = 0.01


@dataclass
class Kernel:
    format: str
    peer: str
    multiply: Callable[..., torch.Tensor]  # Takes the input, then `tensors`.
    tensors: list[torch.Tensor]
    weights: torch.Tensor  # What `tensors` stand for: FP32 [N, K].


def cublas(k: int, n: int) -> Kernel:
    weights = (torch.randn(n, k, device="cuda") / math.sqrt(k)).bfloat16()
    return Kernel("bf16", "cublas", torch.nn.functional.linear, [weights], weights.float())


def int4pack(k: int, n: int) -> Kernel:
    groups = k // GROUP
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    scales = ((torch.rand(n, groups, 1, device="cuda") + 0.5) / 256).bfloat16()
    zero_points = torch.randint(16, (n, groups, 1), device="cuda")
    # The kernel computes (code - 8) * scale + offset, and wants even columns in the high nibble.
    offsets = (8 - zero_points) * scales
    pairs = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
    packed = torch._convert_weight_to_int4pack(pairs, INNER_K_TILES)
    table = torch.cat([scales, offsets], dim=2).transpose(0, 1).contiguous()
    weights = (codes.view(n, groups, GROUP).float() - 8) * scales.float() + offsets.float()

    def multiply(x: torch.Tensor, packed: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x, packed, GROUP, table)

    return Kernel("w4a16_g128_zp", "torch_int4pack", multiply, [packed, table], weights.view(n, k))


def replay_milliseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The median of replays that follow one another without a gap, on a rested GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(replays))


def measure(kernel: Kernel, m: int) -> tuple[float, float]:
    """Returns the microseconds of one call, and the relative error of the last timed one."""
    x = torch.randn(m, kernel.weights.shape[1], device="cuda").bfloat16()
    count = math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in kernel.tensors))
    copies = [[tensor.clone() for tensor in kernel.tensors] for _ in range(count)]
    calls = copies * math.ceil(MIN_CALLS / count)

    kernel.multiply(x, *copies[0])  # cuBLAS cannot start up during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for tensors in calls:
            y = kernel.multiply(x, *tensors)
    replays = max(MIN_REPLAYS, math.ceil(MIN_MILLISECONDS / replay_milliseconds(graph, 3)))
    milliseconds = min(replay_milliseconds(graph, replays) for _ in range(PASSES))

    rows = slice(None, None, math.ceil(m / CHECKED_ROWS))
    expected = x[rows].float() @ kernel.weights.T
    error = (y[rows].float() - expected).norm() / expected.norm()
    return 1000 * milliseconds / len(calls), float(error)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Run this with a CUDA build of PyTorch, on an NVIDIA GPU.")
    torch.manual_seed(0)
    print("op,shape,K,N,M,format,peer,microseconds")
    for build, shapes, sizes in [
        (cublas, ["flash_o", "cmda_o"], [1, 64, 2048]),
        (int4pack, ["flash_o", "flash_q_b", "cmda_o"], [1, 16]),
    ]:
        for shape in shapes:
            k, n = SHAPES[shape]
            kernel = build(k, n)
            for m in sizes:
                microseconds, error = measure(kernel, m)
                point = f"gemm,{shape},{k},{n},{m},{kernel.format},{kernel.peer}"
                if not error <= TOLERANCE:  # Catches NaN too.
                    sys.exit(f"{point}: relative error {error:.4f}, expected at most {TOLERANCE}")
                print(f"{point},{microseconds:.2f}", flush=True)


if __name__ == "__main__":
    main()
