"""SGLang's model classes and loader."""

import sys
from importlib import import_module

import torch

from tests.support.engines import fake_gpu


def prepare():
    # torch and Triton would call the driver if they too saw a GPU.
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith("sglang")
    fake_gpu.stub_packages("sgl_kernel flashinfer deep_gemm cuda cutlass tvm_ffi torchaudio")
    import_module("sglang.kernels.ops.quantization.gptq_marlin_repack").gptq_marlin_repack = fake_gpu.repack_for_marlin
    for module in ("server_args", "model_loader.loader", "models.registry"):
        import_module(f"sglang.srt.{module}")
    torch.library.register_kernel("sglang::per_tensor_quant_fp8", "cpu", fake_gpu.quantize_to_fp8)


def import_model(architecture):
    """Raises for a class that did not import, which SGLang would quietly replace with transformers'."""
    from sglang.srt.models.registry import ModelRegistry

    ModelRegistry.models[architecture]


def build(folder, rendezvous, contexts):
    """Return the empty model, a function that loads its weights, and one that post-processes them."""
    from sglang.srt import distributed, runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed.bootstrap import init_layer_runtime
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_loader.loader import get_model_loader, resolve_model_shared_experts, set_default_torch_dtype
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path=folder, context_length=256, skip_tokenizer_init=True, device="cuda")
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    config, cpu = ModelConfig.from_server_args(arguments), torch.device("cpu")
    distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    init_layer_runtime(model_config=config)
    for initialize in (initialize_moe_config, initialize_fp8_gemm_config, initialize_fp4_gemm_config):
        initialize()
    shared_experts = resolve_model_shared_experts(config, LoadConfig())
    contexts.enter_context(runtime_context.get_model().override(shared_experts=shared_experts))
    loader = get_model_loader(LoadConfig(), config)
    model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
    contexts.enter_context(set_default_torch_dtype(config.dtype))
    return (
        model,
        lambda: loader.load_weights_only(model, loader._get_all_weights(config, model), cpu),
        lambda: loader.postprocess_weights(model, cpu),
    )
