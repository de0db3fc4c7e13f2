"""gpt-oss's published MXFP4 experts reach GGUF without loss."""

import gguf
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantkit
from tests.support import gguf_models, language, tiny


@pytest.mark.slow
def test_native_experts_keep_their_values(tmp_path):
    plain, generator = gguf_models.generate("gpt-oss", tmp_path / "plain"), torch.Generator().manual_seed(0)
    tensors, expected = tiny.load(plain), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(blocks, scales).float().cpu().mT
        views = {"down": values} if "down" in name else {"gate": values[:, ::2], "up": values[:, 1::2]}
        expected |= {f"blk.{name.split('.')[2]}.ffn_{x}_exps.weight": view for x, view in views.items()}
    config = tiny.config_of(plain) | {"quantization_config": {"quant_method": "mxfp4"}}
    source = language.with_tokenizer(tiny.save(tmp_path / "in", tensors, config), merges=[("Ġ", "t")])

    report = quantkit.convert(source, tmp_path / "out.gguf", "gguf:mxfp4_moe")
    stored = gguf_models.tensors_of(tmp_path / "out.gguf")
    assert (len(expected), report.warnings) == (6, [])
    for name, values in expected.items():
        found = gguf.dequantize(stored[name].data, gguf.GGMLQuantizationType.MXFP4)
        assert torch.equal(torch.from_numpy(found), values)
