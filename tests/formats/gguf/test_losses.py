"""A GGUF computes what its source does. What llama.cpp has no place for is refused, unless it is allowed."""

import json

import gguf
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, normalizers

import quantkit
from tests.support import gguf_models, llama_cpp, tiny
from tests.support.validating import edit_json

TEXT = "the quick fox, and then the others"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LAST = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def key_of(file, name):
    field = gguf.GGUFReader(file).fields.get(name)
    return field and field.contents()


def refused_unless_allowed(source, code, words):
    """Return the file that `--allow` gives."""
    file = source.with_name("out.gguf")
    with pytest.raises(quantkit.CheckpointError, match=f"{words}.*--allow {code}"):
        quantkit.convert(source, file, "gguf:f32")
    assert not file.exists()
    warnings = " ".join(quantkit.convert(source, file, "gguf:f32", allow=[code]).warnings)
    assert words in warnings and "--allow" not in warnings
    return file


def embedder(folder, pooling, *more, name="qwen2", package="sentence_transformers.models", **settings):
    """A model without a head, as sentence-transformers saves it."""
    gguf_models.generate(name, folder)
    tensors = {key.removeprefix("model."): each for key, each in tiny.load(folder).items() if key != HEAD}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    [model] = tiny.config_of(folder)["architectures"]
    edit_json(folder / "config.json", architectures=[model.replace("ForCausalLM", "Model")], **settings)
    kinds = enumerate(["Transformer", "Pooling", *more])
    modules = [{"path": f"{at}_{kind}" if at else "", "type": f"{package}.{kind}"} for at, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def hidden_states(folder):
    model, info = hf.AutoModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    ids = hf.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    return model(torch.tensor([ids])).last_hidden_state[0].detach()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pooling", "pool", "settings"),
    [
        ("qwen3-yarn", LAST, lambda states: states[-1], {}),
        ("mistral", {"pooling_mode": "mean"}, lambda states: states.mean(0), {}),
        ("olmo2", {"pooling_mode": ["lasttoken"]}, lambda states: states[-1], {"tie_word_embeddings": False}),
        ("qwen2", {"pooling_mode_cls_token": True}, lambda states: states[0], {"is_causal": False}),
    ],
)
def test_llama_cpp_gives_the_embedding_of_transformers(tmp_path, convert, name, pooling, pool, settings):
    source = embedder(tmp_path / "in", pooling, "Normalize", name=name, **settings)
    report = quantkit.convert(source, file := tmp_path / "out.gguf", "gguf:f32")
    assert report.warnings == []
    states = hidden_states(source)
    torch.testing.assert_close(hidden_states(convert(file, "fp32")[0]), states)
    expected = torch.nn.functional.normalize(pool(states), dim=0)
    torch.testing.assert_close(torch.from_numpy(llama_cpp.embedding(file, TEXT)), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("Normalize",)])
def test_the_modules_are_read_back(tmp_path, convert, more):
    source = embedder(tmp_path / "in", LAST, *more, package="sentence_transformers.base.modules", is_causal=False)
    prompts = {"prompts": {"query": "Query: "}}
    (source / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    quantkit.convert(source, file := tmp_path / "out.gguf", "gguf:f32")
    quantkit.convert(file, again := tmp_path / "again.gguf", "gguf:f16")
    foreign = gguf_models.rewritten(file, tmp_path / "foreign.gguf")
    for each, kinds in ((foreign, ("Normalize",)), (again, more)):
        assert key_of(each, "qwen2.pooling_type") == gguf.PoolingType.LAST
        back, _ = convert(each, "bf16")
        modules = json.loads((back / "modules.json").read_text())
        assert [module["type"].rpartition(".")[2] for module in modules] == ["Transformer", "Pooling", *kinds]
        pooling = json.loads((back / modules[1]["path"] / "config.json").read_text())
        assert [key for key, value in pooling.items() if value is True] == ["pooling_mode_lasttoken"]
        assert (pooling["word_embedding_dimension"], tiny.config_of(back)["is_causal"]) == (128, False)
    assert json.loads((back / "config_sentence_transformers.json").read_text()) == prompts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "words", "kept"),
    [
        ({"pooling_mode": "weightedmean"}, "pools by weightedmean", None),
        ({"pooling_mode_max_tokens": True}, "pools by max", None),
        (LAST | {"pooling_mode_cls_token": True}, "pools by cls and lasttoken", None),
        ({"include_prompt": False}, "include_prompt", gguf.PoolingType.MEAN),
    ],
)
def test_a_pooling_that_llama_cpp_lacks(tmp_path, pooling, words, kept):
    file = refused_unless_allowed(embedder(tmp_path / "in", pooling), "module-lost", words)
    assert key_of(file, "qwen2.pooling_type") == kept


@pytest.mark.parametrize("kind", ["Dense", "LayerNorm"])
def test_another_module_stays_in_a_folder_and_stops_a_gguf(tmp_path, convert, kind):
    source = embedder(tmp_path / "in", LAST, kind, "Normalize")
    (source / f"2_{kind}").mkdir()
    (source / f"2_{kind}/config.json").write_text("{}")
    torch.save({"weight": torch.ones(128)}, source / f"2_{kind}/pytorch_model.bin")
    folder, _ = convert(source, "ct-fp8")
    assert tiny.files_of(folder, "[12]_*/*") == tiny.files_of(source, "[12]_*/*")
    assert key_of(refused_unless_allowed(source, "module-lost", f"2_{kind}/"), "qwen2.pooling_type") == 3


@pytest.mark.parametrize(("name", "to"), [("modules.json", "bf16"), ("1_Pooling/config.json", "gguf")])
def test_modules_that_cannot_be_read_are_not_passed_over(tmp_path, convert, name, to):
    source = embedder(tmp_path / "in", LAST)
    (source / name).write_text("[{")
    with pytest.raises(quantkit.CheckpointError, match=f"{name} is not valid JSON"):
        convert(source, to)


def with_head(folder, make, **settings):
    gguf_models.generate("gemma2", folder, vocab_size=33000)  # more than one chunk of the comparison
    tensors = tiny.load(folder)
    save_file(tensors | {HEAD: make(tensors[EMBEDDING].clone())}, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **settings)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_a_head_with_one_trained_row_has_no_place_in_gemma2(tmp_path, convert, tied):
    trained = with_head(
        tmp_path / "in", lambda head: head.index_fill(0, torch.tensor(32900), 1), tie_word_embeddings=tied
    )
    file = refused_unless_allowed(trained, "head-lost", HEAD)
    assert tiny.config_of(convert(file, "bf16")[0])["tie_word_embeddings"]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tied"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_copy_of_the_embedding_is_dropped_quietly(tmp_path, dtype, tied):
    source = with_head(tmp_path / "in", lambda head: head.to(dtype), tie_word_embeddings=tied)
    assert quantkit.convert(source, tmp_path / "out.gguf", "gguf:f32").warnings == []
    assert "output.weight" not in gguf_models.tensors_of(tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("name", "settings", "context"),
    [
        ("mistral", {}, 100),
        ("phi3", {}, 100),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None}, 100),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2, "layer_types": None}, 256),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}, 256),
    ],
)
def test_the_context_ends_where_an_ignored_sliding_window_starts_to_matter(tmp_path, name, settings, context):
    source = gguf_models.generate(name, tmp_path / "in")
    edit_json(source / "config.json", sliding_window=100, **settings)
    key = f"{name.replace('mistral', 'llama')}.context_length"
    report = quantkit.convert(source, tmp_path / "cut.gguf", "gguf:f32")
    assert (key_of(tmp_path / "cut.gguf", key), len(report.warnings)) == (context, context == 100)
    quantkit.convert(source, tmp_path / "whole.gguf", "gguf:f32", allow=["long-context-differs"])
    for file, expected in (("cut", context), ("whole", 256)):
        quantkit.convert(tmp_path / f"{file}.gguf", tmp_path / "again.gguf", "gguf:f16", overwrite=True)
        assert key_of(tmp_path / "again.gguf", key) == expected


def test_a_normalizer_that_changes_ordinary_text(tmp_path):
    source = gguf_models.generate("llama", tmp_path / "in")
    tokenizer = Tokenizer.from_file(path := str(source / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(path)
    assert "NFC" in quantkit.convert(source, tmp_path / "nfc.gguf", "gguf:f32").warnings[0]
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.save(path)
    refused_unless_allowed(source, "tokenizer-differs", "Lowercase")


def test_experts_that_llama_cpp_would_choose_otherwise(tmp_path):
    source = gguf_models.generate("deepseek2", tmp_path / "in")
    edit_json(source / "config.json", topk_method="group_limited_greedy", n_group=4, topk_group=2)
    refused_unless_allowed(source, "model-differs", "best two")
