"""Every projector against llama.cpp's mtmd library and transformers, in both directions."""

import gguf
import pytest
import torch
import transformers as hf

import quantkit
from quantkit.architectures.towers import TOWERS
from tests.support import gguf_models, mtmd, oracles, tiny, vision_models
from tests.support.vision_models import BREAK, IMAGE, ROWS

TOKENS = torch.arange(3, 40)[None]


@pytest.fixture(scope="module", params=ROWS)
def converted(request, tmp_path_factory):
    """A row's name, its source, and a folder with its F32 model.gguf and projector."""
    folder = tmp_path_factory.mktemp(request.param)
    source = vision_models.generate(request.param, folder / "source")
    report = quantkit.convert(source, folder / "out/model.gguf", "gguf:f32", allow=ROWS[request.param].allow)
    assert report.dropped == []
    return request.param, source, folder / "out"


def in_llama_cpp(name, model, projector):
    """Return the prompt's token ids, the image's embeddings and the last logits."""
    chunks, logits = mtmd.look(model, projector, vision_models.image_for(name), "What is it?")
    tokens, rows = [], []
    for chunk in chunks:
        is_image = isinstance(chunk[0], list)
        ids = [IMAGE] * len(chunk) if is_image else chunk
        if is_image and ROWS[name].kind == "mistral3":
            ids[4::5] = [BREAK] * 2  # after each row of 4 tokens but the last
        tokens, rows = tokens + ids, rows + chunk * is_image
    return torch.tensor([tokens]), torch.tensor(rows), torch.tensor(logits)


def in_transformers(name, folder, tokens):
    """Return the embeddings that the language model is given for the image, and the last logits."""
    model, given = oracles.load(folder, dtype=torch.float32), {}
    model.get_decoder().register_forward_pre_hook(lambda _, __, keywords: given.update(keywords), with_kwargs=True)
    with torch.no_grad():
        logits = model(**vision_models.inputs_for(name, vision_models.image_for(name), tokens)).logits[0, -1]
    rows = given["inputs_embeds"][(tokens == IMAGE) | (tokens == BREAK)]
    return torch.cat([rows, *(given.get("deepstack_visual_embeds") or ())], 1), logits


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_every_tower_has_a_row():
    assert {row.kind for row in ROWS.values()} == TOWERS.keys()


@pytest.mark.slow
def test_llama_cpp_sees_an_image_as_transformers_does(converted):
    name, source, out = converted
    tokens, rows, logits = in_llama_cpp(name, out / "model.gguf", out / "mmproj-model.gguf")
    expected_rows, expected_logits = in_transformers(name, source, tokens)
    assert error(rows, expected_rows) < 0.003 < 0.1 < error(rows.roll(1, 0), expected_rows)
    assert error(logits, expected_logits) < 0.02


@pytest.mark.slow
def test_a_quantized_projector_is_close(converted, tmp_path):
    name, _, out = converted
    quantkit.convert(out, tmp_path / "q.gguf", "gguf:f32", options={"mmproj": "q8_0"})
    exact, rounded = (
        in_llama_cpp(name, out / "model.gguf", file)[1]
        for file in (out / "mmproj-model.gguf", tmp_path / "mmproj-q.gguf")
    )
    assert error(rounded, exact) < 0.1
    assert "Q8_0" in gguf_models.types_of(tmp_path / "mmproj-q.gguf").values() or "unified" in name


@pytest.mark.slow
def test_the_folder_gives_the_whole_model_again(converted, convert):
    _, source, out = converted
    assert [each for each in quantkit.validate(out).findings if each.severity == "error"] == []
    difference = quantkit.diff(source, out)
    assert (difference.relative_error < 1e-7, difference.warnings) == (True, [])
    back, _ = convert(out, "bf16")
    tiny.assert_same(*(oracles.load(each).state_dict() for each in (back, source)))
    assert (back / "preprocessor_config.json").read_text() == (source / "preprocessor_config.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("foreign", [False, True])
def test_the_file_gives_a_causal_language_model(converted, foreign, tmp_path, convert):
    _, source, out = converted
    file = gguf_models.rewritten(out / "model.gguf", tmp_path / "other.gguf") if foreign else out / "model.gguf"
    back, report = convert(file, "fp32")
    assert [each.name for each in report.dropped] == ([] if foreign else ["mmproj-model.gguf"])
    model, info = hf.AutoModelForCausalLM.from_pretrained(back, output_loading_info=True)
    assert not any(info.values())
    with torch.no_grad():
        assert error(model(TOKENS).logits, oracles.load(source, dtype=torch.float32)(TOKENS).logits) < 1e-4
    quantkit.convert(back, tmp_path / "again.gguf", "gguf:f32")
    first, again = (model_keys(each) for each in (out / "model.gguf", tmp_path / "again.gguf"))
    assert again == first


def model_keys(file):
    fields = gguf.GGUFReader(file).fields
    return {
        key: field.contents()
        for key, field in fields.items()
        if key.startswith(fields["general.architecture"].contents())
    }
