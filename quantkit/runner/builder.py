"""Build a checkpoint's transformers model on the meta device, and bind its parameters to the stored weights."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation
from transformers.models.auto import modeling_auto as auto

from quantkit.architectures.config import model_type
from quantkit.architectures.reference.meta_model import config_folder, wrap_errors
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.runner.linear import WeightOps
from quantkit.runner.parameter import StoredParameter
from quantkit.runner.views import Computed, Decode, View

# transformers lists these model types as causal, although their attention is bidirectional.
_ENCODERS = ("bert-generation", "cpmant", "xlnet")


def build_model(
    checkpoint: Checkpoint, dtype: torch.dtype, auto_class: Callable[[PreTrainedConfig], Any]
) -> PreTrainedModel:
    """Return the model in evaluation mode, with its parameters on the meta device."""
    kind = model_type(checkpoint.config)
    if not kind:
        raise CheckpointError("There is no config.json with a model_type, so the model cannot be run. Restore it.")
    if kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} does not define the model type {kind!r}, and quantkit never "
            "runs a checkpoint's own code. Try a newer transformers."
        )
    with (
        wrap_errors(f"transformers cannot build a {kind} model from config.json"),
        config_folder(checkpoint.config) as folder,
    ):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Eager attention is the only implementation that soft-caps its logits without another package.
        attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
        with torch.device("meta"):
            model: PreTrainedModel = auto_class(config).from_config(
                config, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
            )
        model.train(False).requires_grad_(False)
    return model


def causal_class(config: PreTrainedConfig) -> Any:
    kind = config.model_type
    encoder = kind in (*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *_ENCODERS) and not getattr(config, "is_decoder", False)
    bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    if not (config.is_encoder_decoder or encoder or bidirectional):
        if kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return transformers.AutoModelForImageTextToText
        if kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return transformers.AutoModelForCausalLM
    raise CheckpointError(f"A {kind} model is not a causal language model, the only kind that can be run.")


def find_head(model: PreTrainedModel) -> tuple[str, torch.nn.Module]:
    declared = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    for name, module in model.named_modules():
        if module is declared or (declared is None and name.rpartition(".")[2] == "lm_head"):
            return name, module
    raise CheckpointError(f"{type(model).__name__} has no output head that the runner can find.")


def bind_weights(model: PreTrainedModel, views: dict[str, View], ops: WeightOps) -> None:
    """Load vectors and buffers now, and replace larger parameters with `StoredParameter`s, which are read on use."""
    device = ops.store.device
    _compute_buffers(model, device, views)
    dtype_plan = model._get_dtype_plan(model.dtype)
    float32 = build_glob_alternation(list(dtype_plan))[0] if dtype_plan else None
    head = find_head(model)[1]
    for key, empty in model.state_dict().items():
        path, _, leaf = key.rpartition(".")
        module = model.get_submodule(path)
        dtype = torch.float32 if float32 and float32.search(key) else empty.dtype
        view = views.get(key) or _missing_view(key, tuple(empty.shape))
        stored = StoredParameter(view, dtype, ops, torch.float32 if module is head else None)
        if leaf in module._buffers:
            if key in views:
                module._buffers[leaf] = stored.decoded()
        elif leaf in module._parameters:
            module._parameters[leaf] = stored.decoded() if key in views and empty.ndim < 2 else stored  # type: ignore[assignment]


def _compute_buffers(model: PreTrainedModel, device: torch.device, views: dict[str, View]) -> None:
    """Compute RoPE frequencies and other unstored buffers with the model's initializer, as `from_pretrained` does."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    for key, buffer in model.named_buffers(remove_duplicate=False):
        if key not in views:
            path, _, leaf = key.rpartition(".")
            model.get_submodule(path)._buffers[leaf] = torch.zeros_like(buffer, device=device)
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]
    model.initialize_weights()  # type: ignore[no-untyped-call]


def _missing_view(key: str, shape: tuple[int, ...]) -> Computed:
    def refuse(decode: Decode) -> NoReturn:
        raise CheckpointError(f"The model uses {key}, which the checkpoint lacks or holds in another shape.")

    return Computed((), shape, refuse)
