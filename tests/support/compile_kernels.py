"""Compile the Triton kernels for one compute capability, without a GPU, and print each kernel's name."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantkit.kernels import matmul
from quantkit.kernels.gptq import triton_kernel as gptq_kernel
from quantkit.kernels.layers import triton_launch as layers_launch
from quantkit.kernels.low_rank.triton_kernel import add_low_rank
from quantkit.kernels.matmul import triton_launch as matmul_launch
from quantkit.kernels.matmul.groups import Groups
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import triton_launch
from tests.support.kernel_cases import KINDS

PAIRS = [
    ("bf16", "block128"),
    ("block128", "ue8m0"),
    ("fp16", "block32"),
    ("block96", "block64"),
    ("bf16", "channel"),
    ("fp32", "tensor"),
    ("e8m0", "int8"),
    ("block128", "bf16"),
    ("int8", "fp16"),
]


def compile_for(capability, inspect):
    """Make every launch stop after compiling, and hand the result to `inspect`."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton_launch.has_fp8_instructions = lambda device: capability >= 90
    torch.cuda.get_device_capability = lambda device: divmod(capability, 10)
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **settings: inspect(kernel.run(*arguments, grid=grid, warmup=True, **settings))
    )


def launch_plugins():
    values = torch.ones(8, 1024)
    if find_spec("quantkit_microscaling"):
        from quantkit_microscaling import grids, triton_kernels

        for grid, tensor_scale in ((grids.MXFP8, None), (grids.NVFP4, torch.ones(1))):
            groups = grids.Groups(grid, values.byte(), values[:, :: grid.group].byte(), tensor_scale)
            triton_kernels.encode(values, groups, values[0])
            triton_kernels.decode(groups)
    if find_spec("quantkit_int4"):
        from quantkit_int4 import search, triton_kernel

        groups = values.view(8, -1, 128)
        triton_kernel.choose(groups, *search.candidates(groups, torch.bfloat16, True), values[0], values.int())
    if find_spec("quantkit_mlx"):
        from quantkit_mlx import encodings, triton_kernel

        numbers = values[:, ::64].bfloat16().contiguous()
        triton_kernel.choose(encodings.Affine(4, 64, "BF16"), values, values[0], numbers, numbers)


def launch_mixture():
    values, slots = torch.ones(256, 2048, dtype=torch.bfloat16), torch.arange(256)
    for name in "block128", "bf16":
        weights = KINDS[name].empty((768, 2048))
        inputs = matmul.quantize_inputs(values, weights.values.dtype, 128, False) if name != "bf16" else Operand(values)
        stack = weights._replace(values=weights.values[None])
        matmul_launch.grouped_matmul(inputs, stack, Groups(slots.int(), slots), values[:, :768])
    layers_launch.rms_norm(values, values[0], 1e-6)
    layers_launch.rotate(values.view(1, 16, 256, 128), values[None, :, :128], values[None, :, :128])
    layers_launch.swiglu(values)
    add_low_rank(values, values[:, :64].float(), values[:64].float(), 2.0)
    layers_launch.sum_experts(values, slots.view(-1, 2), values[:128, :2])


if __name__ == "__main__":
    capability = int(sys.argv[1])

    def check(compiled):
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert capability >= 90 or "e4m3" not in compiled.asm["ptx"]
        print(compiled.name)

    compile_for(capability, check)
    step = 4 if capability == 90 else 1  # the tests on a GPU run every variant there
    for source, target in PAIRS[::step]:
        triton_launch.transcode(KINDS[source].empty((256, 7168)), KINDS[target].empty((256, 7168)), 1.0)
    triton_launch.amax(KINDS["block128"].empty((256, 7168)))
    launch_plugins()
    launch_mixture()
    block, levels = torch.ones(64, 4096), torch.ones(253)
    gptq_kernel.launch(block, block, block, block, levels, levels[1:], block.byte())
    for name in ("block128", "block32", "channel", "int8")[::step]:
        weights, values = KINDS[name].empty((256, 7168)), torch.ones(128, 7168, dtype=torch.bfloat16)
        inputs = matmul.quantize_inputs(values, weights.values.dtype, weights.block.columns, False)
        matmul_launch.quantize_inputs(values, inputs, None)
        matmul_launch.triton_matmul(inputs, weights, torch.bfloat16)
