"""Compile the Triton kernels of ggml's types for one compute capability, without a GPU, and print their names."""

import sys

import torch

from quantkit.kernels import ggml
from quantkit.kernels.fp4 import FACTORS, FP4_TYPES
from quantkit.kernels.fp4 import triton_kernel as fp4_kernel
from quantkit.kernels.ggml import triton_launch
from quantkit.kernels.iq import IQ_TYPES
from quantkit.kernels.iq import triton_launch as iq_launch
from tests.support.compile_kernels import compile_for


def launch_all(name, importance=None):
    values = torch.zeros(4, 256, dtype=torch.bfloat16)
    scales = ggml.choose_scales(name, values, importance)
    out = torch.zeros(len(scales.dm), ggml.BLOCK_TYPES[name].nbytes, dtype=torch.uint8)
    ggml.pack(scales, values.to(torch.int8), out)
    ggml.encode(name, values, importance, out)
    ggml.decode(name, out)


def launch_iq(name):
    values = torch.zeros(4, 256, dtype=torch.bfloat16)
    iq_launch.encode(name, values, None, out := values.byte())
    iq_launch.decode(name, out, values.float())
    iq_launch.round_strip(name, values.float(), values[0].float(), values.half(), out)


def launch_fp4(name):
    values = torch.zeros(4, 256, dtype=torch.bfloat16)
    fp4_kernel.encode(FP4_TYPES[name], FACTORS[name], values, None, values.byte())


if __name__ == "__main__":
    capability = int(sys.argv[1])

    def check(compiled):
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        is_matmul = "mma" in compiled.asm["ptx"]
        assert is_matmul or compiled.asm["ptx"].count("shfl") < 100, "a sub-block no longer lies in one thread"
        assert "F2I.U8.F16" not in compiled.asm["sass"], "ptxas took a byte of a float16 for its value"
        print(compiled.name)

    compile_for(capability, check)
    ggml.backend_for = lambda device: triton_launch
    for name in sys.argv[2:]:
        (launch_iq if name in IQ_TYPES else launch_fp4 if name in FP4_TYPES else launch_all)(name)
