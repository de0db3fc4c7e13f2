"""Helpers for short calibration runs on tiny models."""

from unittest import mock

import torch

import quantkit
from tests.support import language, tiny
from tests.support.validating import changed

SAMPLE = {"calibration_windows": 16, "calibration_context": 128}


def in_float32():
    """Calibrate in float32 on any processor, as the tests' references run."""
    return mock.patch("quantkit.runner.model.has_bf16_instructions", lambda: False)


def write_text(folder):
    (folder / "text.txt").write_text(language.TRAINING_TEXT[:2100], "utf-8")
    return folder / "text.txt"


def windows_of(text):
    """Return the token ids that calibration with `SAMPLE` takes from `write_text`'s file."""
    return torch.tensor(language.tokenizer().encode(text.read_text("utf-8"))[:2048]).view(16, 128)


def kl(folder, source, text, **arguments):
    held_out = text.with_name("held-out.txt")
    held_out.write_text(language.HELD_OUT_TEXT[:1100], "utf-8")
    return quantkit.perplexity(
        folder, baseline=source, text=held_out, context=128, windows=8, device="cpu", **arguments
    ).kl


def with_outliers(trained, folder):
    """An equivalent model in which a few channels of every projection's inputs are 32 times as large."""
    tensors = tiny.load(trained)
    for layer in ("model.layers.0", "model.layers.1"):
        for producer, consumers in {
            "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
            "mlp.up_proj": ("mlp.down_proj",),
            "self_attn.v_proj": ("self_attn.o_proj",),
        }.items():
            tensors[f"{layer}.{producer}.weight"][5::64] *= 32
            for consumer in consumers:
                tensors[f"{layer}.{consumer}.weight"][:, 5::64] /= 32
    return language.with_tokenizer(changed(trained, folder, tensors))
