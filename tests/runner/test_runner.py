"""The runner's logits against those of transformers, which reads the same files by itself."""

import json
import threading

import pytest
import torch
import transformers as hf

import quantkit
from quantkit.core.checkpoint import Activations
from quantkit.core.encoding import InputRounding
from quantkit.runner import linear
from tests.support import language, oracles, tiny
from tests.support.language import distance, logits, running

pytestmark = pytest.mark.slow

F32 = torch.float32
# In a chain of quantized layers, one flipped rounding flips many more, so that no two implementations agree.
ALL_BUT_QKV = ["layers.1", "o_proj", "mlp"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}

    def source(name):
        if name not in folders:
            folders[name] = oracles.generate(name, tmp_path_factory.mktemp("models") / name, lively=True)
        return folders[name]

    return source


def dequantized_model(folder, scratch):
    config = tiny.config_of(folder)
    config.pop("quantization_config")
    tensors = {name: tensor for name, tensor in tiny.dequantized(folder).items() if not name.endswith("input_scale")}
    return oracles.load(tiny.save(scratch, tensors, config), dtype=F32)


@pytest.mark.parametrize("name", [*oracles.CONFIGS, *oracles.RUNNER_CONFIGS])
def test_logits_equal_transformers_resident_and_streamed(name, sources):
    expected = oracles.logits(oracles.load(sources(name), dtype=F32))
    with running(sources(name)) as runner:
        assert distance(logits(runner), expected) < 1e-4
        assert distance(logits(runner, streamed=True), expected) < 1e-4
        assert runner.warnings == []


@pytest.mark.parametrize(
    ("name", "to"),
    [
        *(("llama", to) for to in tiny.QUANTIZED),
        ("qwen3-moe", "fp8-block"),
        ("mixtral", "int8"),
        ("deepseek", "fp8-block:ue8m0"),
        ("deepseek-no-q-lora", "ct-fp8:channel"),
        ("deepseek-ragged", "fp8-block"),
        ("llava", "ct-fp8:tensor"),
        ("qwen2.5-vl", "fp8-block"),
    ],
)
def test_quantized_weights_give_the_logits_of_their_values(name, to, sources, convert, tmp_path):
    folder, _ = convert(sources(name), to)
    expected = oracles.logits(dequantized_model(folder, tmp_path / "plain"))
    with running(folder, weights_only=True) as runner:
        assert distance(logits(runner), expected) < 1e-4
    with running(folder, weights_only=True, capacity_bytes=0) as runner:
        runner.store.band_elements = 20_000  # nothing is cached, and every matrix is read in bands
        assert distance(logits(runner, streamed=True), expected) < 1e-4
    with running(folder) as runner:
        assert 1e-3 < distance(logits(runner), expected) < 0.5
        assert runner.warnings == []  # every quantized weight had its inputs quantized


def test_unstacked_experts_run_where_transformers_expects_a_stack(sources, convert):
    folder, _ = convert(sources("llama4"), "ct-fp8")
    assert "model.layers.0.feed_forward.experts.2.up_proj" in tiny.quantized_modules(folder)
    expected = oracles.logits(oracles.load(convert(folder, "fp32")[0], dtype=F32))
    with running(folder, weights_only=True) as runner:
        assert distance(logits(runner), expected) < 1e-4
    with running(folder) as runner:
        logits(runner)
        assert runner.warnings == []


def test_matrices_that_transformers_splits_stay_quantized(convert, tmp_path):
    settings = {key: oracles.TEXT[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    config = hf.HrmTextConfig(**settings, num_hidden_layers=2, num_attention_heads=4, head_dim=64)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "in")
    folder, _ = convert(tmp_path / "in", "ct-fp8", allow=["module-unsupported"])
    assert any(name.endswith("gate_up_proj") for name in tiny.quantized_modules(folder))
    expected = oracles.logits(dequantized_model(folder, tmp_path / "plain"))
    with running(folder, weights_only=True) as plain, running(folder) as served:
        assert distance(logits(plain, streamed=True), expected) < 1e-4
        assert distance(logits(served), expected) > 1e-4
        assert served.warnings == []


def test_quantized_stacks_of_experts(sources, convert, tmp_path):
    tensors = tiny.load(sources("llama4"))
    for name in [name for name in tensors if tensors[name].ndim == 3]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / 448
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).to(tiny.FP8), scale
    scheme = tiny.quantization_of(convert(sources("llama"), "ct-fp8")[0])
    folder = tiny.save(tmp_path / "stacked", tensors, tiny.config_of(sources("llama4")), quantization_config=scheme)
    with running(folder) as stacked, running(convert(folder, "ct-fp8")[0]) as unstacked:
        assert distance(logits(stacked), logits(unstacked)) < 1e-4
        assert stacked.warnings == []


def fake_quantized(x, largest=448, group=None, power_of_two=False, scale=None):
    groups = x.reshape(-1, group or x.shape[-1])
    if scale is None:
        scale = groups.abs().amax(1, keepdim=True) / largest
        scale = scale.log2().ceil().exp2() if power_of_two else scale
    codes = (groups * (1 / scale)).clamp(-largest, largest)
    return ((codes.round() if largest == 127 else codes.to(tiny.FP8).float()) * scale).view_as(x)


def assert_inputs_quantized(folder, scratch, rules):
    """Check the runner against transformers with fake-quantized inputs, which `rules(name, inputs)` returns."""
    model = dequantized_model(folder, scratch)
    weights_only = oracles.logits(model)
    for name in tiny.quantized_modules(folder):
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: rules(name, args[0]))
    expected = oracles.logits(model)
    with running(folder) as runner:
        found = logits(runner)
    assert distance(found, expected) < 0.1 * distance(weights_only, expected)


@pytest.mark.parametrize(
    ("to", "rule"),
    [
        ("int8", lambda x: fake_quantized(x, 127)),
        ("ct-fp8:channel", fake_quantized),
        ("ct-fp8:tensor", lambda x: fake_quantized(x, scale=x.abs().max() / 448)),
        ("ct-fp8:block", lambda x: fake_quantized(x, group=128)),
        ("fp8-block", lambda x: fake_quantized(x, group=128)),
        ("fp8-block:ue8m0", lambda x: fake_quantized(x, group=128, power_of_two=True)),
    ],
)
def test_activations_are_quantized_as_the_config_says(to, rule, sources, convert, tmp_path):
    folder, _ = convert(sources("llama"), to, skip=ALL_BUT_QKV)
    assert_inputs_quantized(folder, tmp_path / "plain", lambda name, x: rule(x))


@pytest.mark.parametrize("to", ["ct-fp8:channel", "ct-fp8:block", "ct-fp8:tensor"])
def test_activations_match_the_compressed_tensors_library(to, sources, convert):
    folder, _ = convert(convert(sources("llama"), "fp32")[0], to, skip=ALL_BUT_QKV)
    expected = oracles.logits(oracles.load(folder, dequantize=False, dtype=F32))
    with running(folder) as served, running(folder, weights_only=True) as plain:
        assert distance(logits(served), expected) < 0.1 * distance(logits(plain), expected)


def test_static_activation_scales(sources, tmp_path):
    tensors = tiny.load(sources("llama"))
    tensors |= tiny.tensor_fp8(
        {name: tensor for name, tensor in tensors.items() if ".0.self_attn" in name and "o_proj" not in name}
    )
    # Low enough to clip, and different for modules that share their input.
    scales = {f"model.layers.0.self_attn.{x}_proj": torch.tensor(0.002 + i / 1000) for i, x in enumerate("qkv")}
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    bare = tiny.save(tmp_path / "bare", tensors, quantization_config=config)
    tensors |= {f"{module}.input_scale": scale for module, scale in scales.items()}
    folder = tiny.save(tmp_path / "static", tensors, quantization_config=config)
    assert_inputs_quantized(folder, tmp_path / "plain", lambda name, x: fake_quantized(x, scale=scales[name]))
    with pytest.raises(quantkit.CheckpointError, match=r"static activation scales.*--weights-only"), running(bare):
        pass


def test_activations_that_cannot_be_reproduced_are_refused(sources, convert):
    folder, _ = convert(language.with_tokenizer(sources("llama")), "ct-fp8:channel")
    config = tiny.config_of(folder)
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(quantkit.CheckpointError, match=r"not symmetric.*--weights-only"):
        quantkit.perplexity(folder)
    assert quantkit.perplexity(folder, weights_only=True, windows=1, context=16).activations is None


def test_streaming_reads_each_layer_once_and_holds_one_at_a_time(sources, monkeypatch):
    with running(sources("llama")) as runner:
        reads, held = [], []
        read = runner.store.read
        monkeypatch.setattr(runner.store, "read", lambda stored: reads.append(stored) or read(stored))
        for layer in runner.layers:
            layer.register_forward_hook(lambda *_: held.append(runner.store._cached_bytes))
        runner.hidden_states([torch.full((1, 8), token) for token in range(5)], streamed=True)
    assert len(reads) == len(set(reads)) == 1 + 2 * len(tiny.PROJECTIONS)
    assert max(held) == 2 * sum(rows * columns for rows, columns in tiny.PROJECTIONS.values())


def test_an_interrupted_stream_leaves_no_threads(sources):
    def interrupt(*_):
        raise KeyboardInterrupt

    with running(sources("llama")) as runner:
        with runner.layers[1].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            logits(runner, streamed=True)
        assert "quantkit-pass" not in [thread.name for thread in threading.enumerate()]
        assert logits(runner).isfinite().all()


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({f"{tiny.DOWN}.weight": None}, {}, f"needs {tiny.DOWN}.weight"),
        ({"lm_head.weight": None}, {}, "needs lm_head.weight"),
        ({}, {"intermediate_size": 384}, r"\[256, 512\].*\[256, 384\]"),
        ({}, {"model_type": "home-made"}, "never runs a checkpoint's own code"),
        ({}, {"model_type": None}, "no config.json with a model_type"),
        ({}, {"model_type": "bert"}, "not a causal language model"),
        ({}, {"model_type": "gemma", "use_bidirectional_attention": True}, "not a causal language model"),
        ({}, {"num_attention_heads": "many"}, "cannot build a llama model.*num_attention_heads"),
    ],
)
def test_an_incomplete_or_unsupported_model_is_refused(change, settings, words, tmp_path):
    tensors = {name: tensor for name, tensor in (tiny.llama() | change).items() if tensor is not None}
    with pytest.raises(quantkit.CheckpointError, match=words), running(tiny.save(tmp_path / "in", tensors, **settings)):
        pass


def test_a_missing_expert_is_refused(sources, tmp_path):
    tensors = {
        name: tensor for name, tensor in tiny.load(sources("qwen3-moe")).items() if ".1.mlp.experts.2." not in name
    }
    folder = tiny.save(tmp_path / "in", tensors, tiny.config_of(sources("qwen3-moe")))
    with pytest.raises(quantkit.CheckpointError, match=r"layers\.1\.mlp\.experts"), running(folder):
        pass


def test_what_does_not_run_is_reported(tmp_path):
    tensors = tiny.llama() | {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    with running(tiny.save(tmp_path / "in", tensors, num_hidden_layers=1)) as runner:
        unused, cache = runner.warnings
    assert "does not use model.layers.1." in unused
    assert "KV cache was not quantized" in cache


def test_no_code_from_the_checkpoint_runs(tmp_path):
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = tiny.save(tmp_path / "in", tiny.llama(), auto_map=names, _attn_implementation="someone/kernel")
    language.with_tokenizer(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert quantkit.perplexity(folder, context=16, windows=1).tokens == 15
    assert not (tmp_path / "ran").exists()


def test_a_tied_head(tmp_path):
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(**oracles.TEXT | {"tie_word_embeddings": True})).save_pretrained(tmp_path)
    assert "lm_head.weight" not in tiny.load(tmp_path)
    with running(tmp_path) as runner:
        assert distance(logits(runner), oracles.logits(oracles.load(tmp_path, dtype=F32))) < 1e-4


def test_a_plugins_input_rounding_overrides_the_built_in_strategies():
    class Unchanged(InputRounding):
        label = "unchanged"

        def round(self, values, scale):
            return values

    with pytest.raises(quantkit.CheckpointError, match="their strategy is tensor_group"):
        linear._check_activations(activations := Activations(strategy="tensor_group"))
    linear._check_activations(activations._replace(rounding=Unchanged()))
