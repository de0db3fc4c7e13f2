"""Compile the Triton kernels of ggml's types for one compute capability, without a GPU, and print their names."""

import sys

import torch

from quantkit.kernels import ggml
from quantkit.kernels.ggml import triton_launch
from tests.support.compile_kernels import compile_for


def launch_all(name, importance):
    values = torch.zeros(4, 256, dtype=torch.bfloat16)
    scales = ggml.choose_scales(name, values, importance)
    out = torch.zeros(len(scales.dm), ggml.BLOCK_TYPES[name].nbytes, dtype=torch.uint8)
    ggml.pack(scales, values.to(torch.int8), out)
    ggml.encode(name, values, importance, out)
    ggml.decode(name, out)


if __name__ == "__main__":
    capability = int(sys.argv[1])

    def check(compiled):
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["ptx"].count("shfl") < 100, "a sub-block no longer lies in one thread"
        assert "F2I.U8.F16" not in compiled.asm["sass"], "ptxas took a byte of a float16 for its value"
        print(compiled.name)

    compile_for(capability, check)
    ggml.backend_for = lambda device: triton_launch
    for name in sys.argv[2:]:
        launch_all(name, None)
