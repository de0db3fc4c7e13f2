"""Adapters that PEFT makes over the tiny models, and PEFT's own logits for them."""

import warnings
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

IDS = torch.randint(3, 60, (2, 24), generator=torch.Generator().manual_seed(0))


def require(package):
    """Import PEFT or bitsandbytes, or skip. Importing either would ask the hub for a kernel."""
    with mock.patch("kernels.get_kernel", side_effect=ImportError) if find_spec("kernels") else nullcontext():
        if find_spec("bitsandbytes"):
            import_module("bitsandbytes")
        return pytest.importorskip(package, reason=f"needs {package}: pip install {package}")


def load(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    is_vision = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def make_adapter(base, folder, vocabulary=None, kind="LoraConfig", model=None, **settings):
    """Save an adapter whose trainable tensors are all random, and return PEFT's model with it, not merged."""
    peft = require("peft")
    model = model or load(base)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        model = peft.get_peft_model(model, getattr(peft, kind)(**settings)).eval()
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model
