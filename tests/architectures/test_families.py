"""The model families' records: against transformers, and as a plugin provides them."""

import json
from copy import deepcopy

import pytest
import torch
import transformers as hf
from transformers.core_model_loading import revert_weight_conversion

import quantkit
from quantkit.architectures.experts import stacked_layers
from quantkit.architectures.reference.records import matches_record
from quantkit.architectures.registry import built_in_families, collect_families
from quantkit.architectures.settings import Settings
from quantkit.core import plugins
from quantkit.core.names import without_wrappers
from tests.support import gguf_models, tiny
from tests.support.gguf_models import sizes
from tests.support.validating import changed, found

RECORDS = {kind: family for family in built_in_families() for kind in vars(family).get("models", ())}
ALIASES = {"kimi_k2": "deepseek_v3"}  # model types that transformers loads with another type's classes
SIZES = {
    **dict(gguf_models.MODELS.values()),
    "llama": {},
    "ministral": {"head_dim": 32},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}


def built_by_transformers(kind):
    """Return a tiny model's text config, and the shapes of its language model's tensors under their saved names."""
    settings = deepcopy(sizes.BASE | SIZES.get(kind, {}) | {"tie_word_embeddings": False})
    settings = {key: value for key, value in settings.items() if value is not ...}
    if "_vl" in kind:
        config = hf.AutoConfig.for_model(kind.removesuffix("_text"), text_config=settings, tie_word_embeddings=False)
    else:
        config = hf.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        model = getattr(hf, RECORDS[kind].models[kind].class_name)(config)
    saved = gguf_models.PUBLISHED.get(kind, dict)(revert_weight_conversion(model, model.state_dict()))
    shapes = {without_wrappers(name): tuple(each.shape) for name, each in saved.items() if "visual." not in name}
    for each in stacked_layers(shapes):
        stacks = {stack.stored_name(each.layer) for stack in each.stacking}
        shapes = {name: shape for name, shape in shapes.items() if name not in stacks} | each.view_shapes()
    return config.get_text_config().to_dict(), shapes


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_describes_the_tensors_that_transformers_builds(kind):
    config, expected = built_by_transformers(ALIASES.get(kind, kind))
    record = RECORDS[kind]
    family = record(Settings(record.models[kind].defaults | config | {"model_type": kind}, "config.json"))
    slots = {slot.name: slot for slot in family.outer_slots(config["vocab_size"])}
    for layer in range(family.layers):
        slots |= {f"{family.layer_prefix}{layer}.{slot.name}": slot for slot in family.layer_slots(layer)}
    described = {
        without_wrappers(family.saved_name(name.format(expert))): slot
        for name, slot in slots.items()
        for expert in range(slot.experts or 1)
    }
    assert {name: slot.shape for name, slot in described.items() if name in expected or not slot.optional} == expected


UNTIED = {kind for family in built_in_families() for kind in family.untied.split()}
MULTIMODAL = [kind for family in built_in_families() for kind in family.multimodal]


@pytest.mark.parametrize("kind", sorted({*UNTIED, *MULTIMODAL, *RECORDS}))
def test_the_records_list_exactly_the_types_that_transformers_does_not_tie(kind):
    tied = getattr(hf.AutoConfig.for_model(ALIASES.get(kind, kind)), "tie_word_embeddings", False)
    assert tied != (kind in UNTIED)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_record_describes_a_multimodal_model_as_it_is_published(kind):
    config = hf.AutoConfig.for_model(kind, **{"vision_config": {"vision_use_head": False}} if kind == "gemma3" else {})
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config)
    state = model.state_dict()
    saved = state if "qwen" in kind else revert_weight_conversion(model, state)
    shapes = {name.replace("tower.", "tower.vision_model."): tuple(each.shape) for name, each in saved.items()}
    settings = json.loads(config.to_json_string(use_diff=False))
    assert matches_record(settings, shapes)
    lost = next(name for name in shapes if "vis" in name and name.endswith("fc2.bias"))
    assert not matches_record(settings, {name: shape for name, shape in shapes.items() if name != lost})


def test_no_two_records_claim_one_name_or_model_type():
    assert collect_families(True).problems == []
    assert len(RECORDS) == sum(len(vars(family).get("models", ())) for family in built_in_families())


PLUGIN = """
from quantkit.api import hookimpl
from quantkit.api.gguf import Llama, Model, Slot

QUANTKIT_API = 1

class Ungated(Llama):
    name = "ungated"
    shape_checks = True
    models = {"ungated": Model("UngatedForCausalLM", Llama.models["llama"].defaults)}

    def mlp_slots(self, layer):
        inner = 2 * self.config.count("half_width")
        return [
            Slot("mlp.up_proj.weight", "ffn_up.weight", (inner, self.hidden)),
            Slot("mlp.down_proj.weight", "ffn_down.weight", (self.hidden, inner)),
        ]

class Floored(Llama):
    name = "floored"
    models = {"floored": Model("FlooredForCausalLM", Llama.models["llama"].defaults)}

    def mlp_slots(self, layer):
        inner = max(self.config.count("min_width", 512), self.hidden)
        return [Slot("mlp.down_proj.weight", "ffn_down.weight", (self.hidden, inner))]

@hookimpl
def quantkit_gguf_architectures():
    return [Ungated, Floored]
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (metadata := tmp_path / "site/acme-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[quantkit]\nacme = acme_families\n")
    (tmp_path / "site/acme_families.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path / "site")
    plugins.clear_cache()
    yield
    plugins.clear_cache()


def test_one_module_of_a_plugin_gives_a_family_gguf_and_shape_checks(plugin, tmp_path, convert):
    tensors = {name: each for name, each in tiny.llama().items() if "gate_proj" not in name}
    source = tiny.save(tmp_path / "in", tensors, model_type="ungated", half_width=256)
    report = quantkit.validate(source)
    assert (report.findings, report.notes) == ([], [])
    tiny.assert_same(tiny.load(convert(convert(source, "gguf:bf16")[0], "bf16")[0]), tensors)

    assert found(changed(source, tmp_path / "unstated", half_width=None)) == {}
    assert found(changed(source, tmp_path / "narrow", half_width=128)).keys() == {"wrong-shape"}
    for part, code in (("up_proj", "missing-tensor"), ("input_layernorm", "missing-everywhere")):
        lost = {name: None for name in tensors if part in name}
        assert found(changed(source, tmp_path / part, lost)).keys() == {code}


def test_a_plugin_that_does_not_ask_for_shape_checks_gets_none(plugin, tmp_path):
    assert found(tiny.save(tmp_path / "in", tiny.llama(), model_type="floored")) == {}
