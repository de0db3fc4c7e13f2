"""vLLM's model classes and loader."""

import os
import re
import sys
from importlib import import_module

import torch

from tests.support.engines import fake_gpu

_SLOW_IMPORTS = """
    engine.arg_utils model_executor.model_loader v1.attention.backends.flash_attn v1.attention.backends.flex_attention
    v1.attention.backends.triton_attn
"""
"""Imported once, so that each load need not."""


def prepare():
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="WARNING")  # the first lets it import Triton
    fake_gpu.stub_packages("vllm._C_stable_libtorch vllm._moe_C_stable_libtorch oss_harmony cutlass cuda quack")
    fake_gpu.stub_packages("vllm.vllm_flash_attn._vllm_fa2_C vllm.vllm_flash_attn._vllm_fa3_C")
    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = fake_gpu.returning("vllm.platforms.cuda.CudaPlatform")
    platforms._current_platform = None
    assert platforms.current_platform.is_cuda()
    _replace_kernels()
    for module in _SLOW_IMPORTS.split():
        import_module(f"vllm.{module}")
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()


def _replace_kernels():
    from vllm import _custom_ops as ops

    for name in filter(re.compile(r"cutlass_.*_support(ed|s_.*)|.*_quant_supported").fullmatch, dir(ops)):
        setattr(ops, name, fake_gpu.returning("fp4" not in name))  # only Blackwell has FP4 kernels
    ops.gptq_marlin_repack = ops.gptq_marlin_moe_repack = fake_gpu.repack_for_marlin
    ops.machete_prepack_B = lambda weight, *args, **kwargs: weight
    torch.ops._C.static_scaled_fp8_quant = lambda codes, x, scale, *_: fake_gpu.quantize_to_fp8(x, codes, scale, True)
    fake_gpu.stub_packages("vllm.compilation.passes.pass_manager")  # its fusions look into the compiled operators

    class AnyOperator(type(torch.ops._C)):
        def __getattr__(self, name):
            # As they are imported, vLLM's `_*_ops` modules register meta kernels for the operators that exist.
            caller = sys._getframe(1)
            registering = caller.f_code.co_name == "<module>" and re.match(r"vllm\._", caller.f_globals["__name__"])
            try:
                return super().__getattr__(name)
            except AttributeError:
                if registering or name.startswith("__"):
                    raise
                return fake_gpu.placeholder(name)

    torch.ops._C.__class__ = AnyOperator


def import_model(architecture):
    from vllm import ModelRegistry

    # vLLM runs a class that it lacks through transformers' model, with its own linear layers and experts.
    ModelRegistry.models.get(architecture, ModelRegistry.models["TransformersMoEForCausalLM"]).load_model_cls()


def build(folder, rendezvous, contexts):
    """Return the empty model, a function that loads its weights, and one that post-processes them."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor import model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(
        model=folder,
        max_model_len=256,
        skip_tokenizer_init=True,
        enforce_eager=True,
        distributed_executor_backend="uni",
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    settings = config.model_config
    contexts.enter_context(set_current_vllm_config(config))
    contexts.enter_context(set_default_torch_dtype(settings.dtype))
    distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    loader = model_loader.get_model_loader(config.load_config)
    model = loader.create_model(config, settings)
    for name, module in model.named_modules():
        if name.endswith(".kv_b_proj"):  # it is unpacked by a kernel, as its product with the identity
            module.quant_method.apply = lambda layer, x, bias=None: x.new_zeros(len(x), layer.output_size)
    return (
        model,
        lambda: loader.load_weights(model, settings),
        lambda: model_loader.utils.process_weights_after_loading(model, settings, torch.device("cpu")),
    )
