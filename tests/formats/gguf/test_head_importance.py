"""Without an importance matrix, the head's scale search is weighted by the final norm."""

import gguf
import numpy as np
import pytest

import quantkit
from tests.support import gguf_models, language, tiny
from tests.support.validating import changed

pytestmark = pytest.mark.slow
LOUD = slice(3, None, 64)


def with_loud_channels(name, tmp_path):
    source = gguf_models.generate(name, tmp_path / "made", hidden_size=256)
    norm = tiny.load(source)["model.norm.weight"]
    norm[LOUD] = 30
    return language.with_tokenizer(changed(source, tmp_path / "in", {"model.norm.weight": norm}))


def head_of(file):
    tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    return gguf.dequantize(head.data, head.tensor_type)


@pytest.mark.parametrize("name", ["llama-llama3", "gemma3"])
def test_columns_behind_large_norm_weights_are_rounded_more_finely(name, tmp_path):
    source = with_loud_channels(name, tmp_path)
    plain, direct, indirect = (tmp_path / f"{each}.gguf" for each in ("plain", "direct", "indirect"))
    quantkit.convert(source, plain, "gguf:f32")
    quantkit.convert(source, direct, "gguf:q4_k_m", device="cpu")
    quantkit.convert(plain, indirect, "gguf:q4_k_m", device="cpu")
    errors = np.square(head_of(direct) - head_of(plain))
    assert errors[:, LOUD].mean() < 0.2 * errors.mean()
    assert (head_of(direct) == head_of(indirect)).all()
