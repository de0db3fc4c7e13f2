"""`validate` applies each engine's loading rules, `convert` fixes what breaks them, and its outputs pass them."""

import contextlib

import pytest
import torch

import quantkit
from tests.support import oracles, tiny
from tests.support.validating import BLOCK, LAYER, changed, failing, findings, found, only

ALL, SERVERS = "vllm transformers sglang", "vllm sglang"
KEY = "modules_to_not_convert"


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama):
    """Return a function that converts a model from `oracles`, and caches the output folder."""
    root = tmp_path_factory.mktemp("made")

    def make(to, model="llama", skip=()):
        source, folder = root / model, root / f"{model}-{to}-{'-'.join(skip)}"
        if not source.exists():
            oracles.generate(model, source)
        if not folder.exists():
            quantkit.convert(source, folder, to, skip=skip, calibrate="none")
        return folder

    return make


def reconfigured(source, folder, without=(), **changes):
    config = {key: value for key, value in tiny.quantization_of(source).items() if key not in without}
    return changed(source, folder, quantization_config=config | changes)


def assert_repairs(source, convert):
    folder, report = convert(source, quantkit.inspect(source).format)
    assert report.relative_error == 0
    assert (failing(folder), found(folder, deep=True)) == ("", {})
    codes = [
        {name: tiny.load(each)[f"{name}.weight"] for name in tiny.quantized_modules(each)} for each in (source, folder)
    ]
    tiny.assert_same(*codes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lists", "engines"),
    [
        ({KEY: ["lm_head", tiny.DOWN]}, ""),
        ({"ignored_layers": ["lm_head", tiny.DOWN]}, ""),
        ({}, ALL),
        ({KEY: [tiny.DOWN]}, "transformers"),  # a list drops the default skip of the head
        ({KEY: ["lm_head", "layers.0.mlp.down_proj"]}, "vllm"),
        ({KEY: ["lm_head", r"model\.layers\.0\.mlp\.d.*"]}, SERVERS),
        ({KEY: ["lm_head", r"re:.*0\.mlp\.down_proj"]}, ALL),
        ({KEY: ["lm_head", tiny.DOWN], "ignored_layers": []}, "sglang"),
        ({KEY: ["lm_head"], "ignored_layers": [tiny.DOWN]}, "transformers"),
    ],
)
def test_fp8_skip_list_matching_in_each_engine(made, tmp_path, convert, lists, engines):
    source = changed(made("fp8-block", skip=[tiny.DOWN]), tmp_path / "in", quantization_config=BLOCK | lists)
    assert failing(source, "skip-missing") == engines
    assert quantkit.validate(source).ok == (engines != ALL)
    assert_repairs(source, convert)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entries", "engines"),
    [
        (["lm_head", r"re:.*0\.mlp\.down"], ""),
        (["lm_head"], ALL),
        ([tiny.DOWN], "transformers"),
        (["lm_head", "0.mlp.down_proj"], "vllm transformers"),
        (["lm_head", "re:layers.0.mlp.down_proj"], ALL),  # anchored at the start
        (["lm_head", f"{LAYER}.mlp"], ALL),  # a parent never covers its children
    ],
)
def test_ignore_list_matching_in_each_engine(made, tmp_path, convert, entries, engines):
    source = reconfigured(made("int8", skip=[tiny.DOWN]), tmp_path / "in", ignore=entries)
    assert failing(source, "skip-missing") == engines
    assert_repairs(source, convert)
    with pytest.raises(AssertionError) if "transformers" in engines else contextlib.nullcontext():
        oracles.load(source, dequantize=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "entry", "engines"),
    [
        ("fp8-block", tiny.DOWN, ALL),
        ("fp8-block", LAYER, "transformers sglang"),
        ("fp8-block", "n_proj", "transformers"),
        ("fp8-block", f"{LAYER}.self_attn.qkv_proj", SERVERS),
        ("ct-fp8", "re:.*gate", ALL),
        ("ct-fp8", "o_proj", "sglang"),
        ("ct-fp8", "Linear", "transformers"),
    ],
)
def test_an_entry_that_also_matches_a_quantized_module(made, tmp_path, convert, to, entry, engines):
    lists = dict.fromkeys(["ignore"] if to == "ct-fp8" else [KEY, "ignored_layers"], ("lm_head", entry))
    source = reconfigured(made(to), tmp_path / "in", **lists)
    assert failing(source, "skip-hits-quantized") == engines
    assert_repairs(source, convert)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["re:(", r"re:(.*){25}\1\d\d"])
def test_a_pattern_that_cannot_be_matched(made, tmp_path, pattern):
    assert failing(reconfigured(made("int8"), tmp_path / "in", ignore=["lm_head", pattern]), "invalid-pattern") == ALL


@pytest.mark.slow
@pytest.mark.parametrize(("model", "engines"), [("qwen3-moe", SERVERS), ("deepseek", "")])
@pytest.mark.parametrize("to", ["fp8-block", "ct-fp8"])
def test_a_router_that_is_not_listed(made, tmp_path, model, engines, to):
    lists = dict.fromkeys(["ignore"] if to == "ct-fp8" else [KEY, "ignored_layers"], ("lm_head",))
    source = reconfigured(made(to, model), tmp_path / "in", **lists)
    assert failing(source, "skip-missing") == engines
    oracles.load(source, dequantize=False)


@pytest.mark.slow
def test_experts_are_skipped_by_the_layer(made, tmp_path):
    def check(name, source, key, entries, code="skip-missing"):
        routers = [each for each in tiny.skip_list(source) if "experts" not in each]
        return failing(reconfigured(source, tmp_path / name, ["ignored_layers"], **{key: routers + entries}), code)

    layer = f"{LAYER}.block_sparse_moe.experts"
    plain = made("ct-fp8", "mixtral", skip=[layer])
    assert check("none", plain, "ignore", []) == ALL
    assert check("stored", plain, "ignore", [f"{layer}.0.w{n}" for n in (1, 2, 3)]) == "sglang"
    assert check("one", made("fp8-block", "mixtral"), KEY, [f"{layer}.3.w2"], "skip-hits-quantized") == ALL


def test_targets(made, tmp_path):
    def check(name, source, code, *groups):
        return failing(reconfigured(source, tmp_path / name, config_groups=dict(enumerate(groups)), ignore=[]), code)

    source = made("ct-fp8", skip=["mlp"])
    group = tiny.quantization_of(source)["config_groups"]["group_0"]
    assert check("attention", source, "not-targeted", group | {"targets": ["re:.*self_attn"]}) == "sglang"
    assert check("less", source, "not-targeted", group | {"targets": ["re:.*[qkv]_proj"]}) == ALL
    other = group | {"targets": ["re:.*o_proj"], "weights": group["weights"] | {"strategy": "tensor"}}
    mixed = reconfigured(source, tmp_path / "mixed", config_groups={"a": group, "b": other})
    assert set(found(mixed)) == {"scheme-mismatch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "without", "changes", "engines"),
    [
        ("fp8-block", ["activation_scheme"], {}, SERVERS),
        ("fp8-block", [], {"activation_scheme": "static"}, SERVERS),
        ("fp8-block", [], {"scale_fmt": None}, "transformers"),
        ("ct-fp8", ["quantization_status"], {}, "transformers"),
        ("ct-fp8", [], {"quantization_status": "frozen"}, "transformers"),
        ("ct-fp8", [], {"quantization_status": "initialized"}, "transformers"),
        ("ct-fp8", [], {"quantization_status": "calibration"}, "transformers"),
        ("ct-fp8", [], {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, SERVERS),
    ],
)
def test_configs_that_an_engine_rejects(made, tmp_path, convert, to, without, changes, engines):
    source = reconfigured(made(to), tmp_path / "in", without, **changes)
    assert failing(source, "config-rejected") == engines
    assert_repairs(source, convert)


def test_a_config_under_compression_config(made, tmp_path, convert):
    source = made("ct-fp8")
    source = changed(source, tmp_path / "in", quantization_config=None, compression_config=tiny.quantization_of(source))
    assert failing(source, "config-rejected") == "transformers"
    assert_repairs(source, convert)


def test_an_empty_sparsity_config_is_a_warning(made, tmp_path, convert):
    source = reconfigured(made("ct-fp8"), tmp_path / "in", sparsity_config={}, version="9.0", novelty=1)
    assert only(source, deep=True).severity == "warning"
    assert "vLLM 0.6.6" in only(source, engine="vllm").message
    assert_repairs(source, convert)


def test_deep_checks_the_compressed_tensors_schema(made, tmp_path, convert):
    groups = tiny.quantization_of(made("int8"))["config_groups"]
    groups["group_0"]["weights"]["novelty"] = 1
    source = reconfigured(made("int8"), tmp_path / "in", config_groups=groups)
    assert (found(source), only(source, deep=True).code) == ({}, "schema")
    assert_repairs(source, convert)


@pytest.mark.slow
def test_static_activations_without_their_scales(made, tmp_path, convert):
    groups = tiny.quantization_of(made("ct-fp8:tensor"))["config_groups"]
    groups["group_0"]["input_activations"]["dynamic"] = False
    source = reconfigured(made("ct-fp8:tensor"), tmp_path / "in", config_groups=groups)
    assert len(found(source)["missing-scale"]) == 14
    assert_repairs(source, convert)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "name", "change", "code", "engines"),
    [
        ("fp8-block", "weight_scale", lambda scale: scale, "scale-name", ALL),
        ("fp8-block", "scale", lambda scale: scale, "scale-name", SERVERS),
        ("ct-fp8:block", "weight_scale_inv", lambda scale: scale, "scale-name", ALL),
        ("fp8-block:ue8m0", "weight_scale_inv", lambda scale: (scale.log2() + 127).byte(), "scale-dtype", SERVERS),
        ("ct-fp8:channel", "weight_scale", torch.flatten, "scale-shape", "transformers"),
        ("ct-fp8:tensor", "weight_scale", torch.squeeze, "scale-shape", "transformers"),
    ],
)
def test_scales_as_each_engine_needs_them(made, tmp_path, convert, to, name, change, code, engines):
    [(old, scale)] = [item for item in tiny.load(made(to)).items() if item[0].startswith(f"{tiny.DOWN}.weight_")]
    source = changed(made(to), tmp_path / "in", {old: None} | {f"{tiny.DOWN}.{name}": change(scale)})
    assert failing(source, code) == engines
    assert_repairs(source, convert)


def test_per_tensor_fp8_under_the_engines_names_and_modelopt(tmp_path):
    tensors = tiny.tensor_fp8(tiny.llama())
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    assert failing(tiny.save(tmp_path / "fp8", tensors, quantization_config=config), "scale-name") == "transformers"
    tensors |= {name.replace("weight_", "input_"): torch.ones(()) for name in tensors if name.endswith("_scale")}
    config = {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": ["lm_head", "*.1.mlp*"]}
    source = tiny.save(tmp_path / "modelopt", tensors, quantization_config=config)
    assert len(found(source, engine="vllm")["skip-hits-quantized"]) == 3
    assert "wrong-engine" in found(source, engine="transformers")


@pytest.mark.parametrize(
    ("module", "shape", "engines"),
    [
        ("mlp.down_proj", (256, 200), ALL),
        ("self_attn.k_proj", (64, 256), SERVERS),
        ("mlp.up_proj", (64, 256), "sglang"),
    ],
)
def test_blocks_that_do_not_divide(tmp_path, module, shape, engines):
    tensors = tiny.block_fp8(tiny.llama() | {f"{LAYER}.{module}.weight": tiny.randn(*shape)})
    source = tiny.save(tmp_path / "in", tensors, model_type="novel", quantization_config=BLOCK)
    assert failing(source, "ragged-blocks") == engines


def test_tensor_parallel_limits(llama, made, convert):
    smaller, _ = convert(llama, "fp8-block", options={"block": 64})
    for source, sizes in ((llama, [1, 2, 4]), (made("fp8-block"), [1]), (smaller, [1, 2, 4])):
        for size in range(1, 9):
            errors = [each for each in findings(source, tp=size) if each.code == "tensor-parallel"]
            assert bool(errors) == (size not in sizes)
            assert all(each.severity == "error" and f"are {str(sizes)[1:-1]}." in each.message for each in errors)


@pytest.mark.parametrize(("to", "severity"), [("fp8-block", "warning"), ("ct-fp8:block", "error")])
def test_experts_that_do_not_divide(made, to, severity):
    report = quantkit.validate(made(to, "qwen3-moe", skip=["self_attn"]), engine="vllm", tp=2)
    assert {each.severity for each in report.findings if each.code == "tensor-parallel"} == {severity}


def test_an_engine_that_does_not_load_the_format(llama):
    assert only(llama, engine="llama.cpp").code == "wrong-engine"


@pytest.mark.slow
@pytest.mark.parametrize("model", oracles.CONFIGS)
def test_every_output_passes_for_each_engine_that_the_manual_says_loads_it(made, model):
    experts = model not in ("llama", "llava", "qwen2.5-vl")
    for to in tiny.FORMATS:
        in_blocks = to.startswith("fp8-block")
        unloadable = {
            "vllm": False,
            "sglang": (experts and to == "int8") or (in_blocks and model in ("llama", "llava", "llama4")),
            "transformers": in_blocks if model == "llama4" else experts and to in ("ct-fp8:block", "int8"),
        }
        source = made(to, model)
        assert quantkit.validate(source, deep=True).ok
        for engine, fails in unloadable.items():
            report = quantkit.validate(source, engine=engine)
            assert report.ok != fails, (to, engine, report.findings)
            assert {each.code for each in report.findings} <= {"no-tokenizer", "experts-unsupported", "scale-name"}
