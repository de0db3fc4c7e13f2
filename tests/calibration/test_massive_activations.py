"""Calibrated `int8` leaves the MLPs that add or cancel massive activations unquantized, and no others."""

import json
from functools import partial

import pytest
import torch

import quantkit
from quantkit.calibration import massive_activations
from quantkit.calibration.massive_activations import find_sink_mlps
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from tests.support import gguf_models, language, oracles, tiny
from tests.support.calibrating import SAMPLE, write_text
from tests.support.validating import changed

pytestmark = pytest.mark.slow

SINK_MLP = {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}


@pytest.fixture(scope="module")
def sink(trained, tmp_path_factory):
    """Layer 0 adds a massive activation to each "w". Channel 0 marks that token, and one neuron answers to it."""
    tensors = tiny.load(trained)
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[language.tokenizer().encode("w"), 0] = 10
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"][0] = torch.eye(embedding.shape[1])[0]
    tensors["model.layers.0.mlp.down_proj.weight"][1, 0] = 1000
    return language.with_tokenizer(changed(trained, tmp_path_factory.mktemp("sink") / "model", tensors))


@pytest.fixture
def calibrate(convert, tmp_path):
    return partial(convert, to="int8", calibrate=write_text(tmp_path), **SAMPLE)


def unquantized(report):
    return {each.name for each in report.kept if ".layers." in each.name}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_mlp_that_makes_a_sink_stays_as_it_is(sink, calibrate, device):
    folder, report = calibrate(sink, device=device)
    assert (unquantized(report), report.warnings) == (SINK_MLP, [])
    assert "massive activations" in report.notes[0]
    source, written = tiny.load(sink), tiny.load(folder)
    for name in ("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"):
        assert torch.equal(written[f"model.layers.0.{name}.weight"], source[f"model.layers.0.{name}.weight"])
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (len(config["config_groups"]), SINK_MLP - set(config["ignore"])) == (1, set())
    served = oracles.logits(oracles.load(folder, dequantize=False))
    assert language.distance(served, oracles.logits(oracles.load(sink))) < 0.03


def test_a_model_without_sinks_is_quantized_whole(trained, calibrate):
    report = calibrate(trained)[1]
    assert (unquantized(report), report.notes) == (set(), [])


@pytest.mark.parametrize(
    "arguments", [{"options": {"int8.types": "re:.*=int8"}}, {"options": {"smoothing": 0}}, {"to": "int8:w8a16"}]
)
def test_pinned_types_and_outputs_that_are_not_smoothed_spare_nothing(sink, calibrate, arguments):
    report = calibrate(sink, **arguments)[1]
    assert (unquantized(report), report.notes) == (set(), [])


def test_a_recipe_repeats_the_choice_and_is_not_overruled(sink, trained, calibrate, tmp_path):
    for source, expected in ((sink, SINK_MLP), (trained, set())):
        calibrate(source, save_recipe=tmp_path / f"{len(expected)}.json")
        assert unquantized(calibrate(sink, recipe=tmp_path / f"{len(expected)}.json")[1]) == expected


def test_a_dry_run_says_that_the_output_can_grow_unless_the_types_are_pinned(sink, tmp_path):
    dry_run = partial(quantkit.convert, sink, tmp_path / "out", "int8", calibrate="auto", dry_run=True)
    assert "the output is then larger" in dry_run().notes[0]
    assert dry_run(options={"int8.types": "re:.*=int8"}).notes == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3", {f"model.layers.{n}.mlp.{name}_proj" for n in (0, 1) for name in ("gate_up", "down")}),
        ("deepseek3", SINK_MLP),
        ("mamba2", set()),
        ("mixtral", set()),
        ("granitemoe-shared", set()),
    ],
)
def test_only_the_mlps_of_layers_without_experts_are_spared(name, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(massive_activations, "_moving_sinks", lambda layers: {each.layer for each in layers})
    checkpoint = open_checkpoint(resolve(gguf_models.generate(name, tmp_path / "in")))
    assert find_sink_mlps(checkpoint, torch.arange(32).view(2, 16), "cpu") == expected


def test_hidden_states_with_several_streams_are_measured_too(tmp_path, monkeypatch):
    monkeypatch.setattr(massive_activations, "_moving_sinks", lambda layers: {layers[0].layer})
    checkpoint = open_checkpoint(resolve(gguf_models.generate("gemma3n", tmp_path / "in")))
    found = find_sink_mlps(checkpoint, torch.arange(32).view(2, 16), "cpu")
    assert {name.partition("layers.")[2] for name in found} == {f"0.mlp.{name}_proj" for name in ("gate", "up", "down")}


@pytest.mark.real
def test_smollm2_makes_its_sink_in_one_layer_and_cancels_it_in_the_last_two(smollm2):
    """In transformers, the first token's norm goes from 132 to 25,616 in layer 11, and then to 10,235 and 5,678."""
    windows = torch.arange(1000, 1128)[None]
    found = find_sink_mlps(open_checkpoint(resolve(smollm2)), windows, "cpu")
    assert found == {f"model.layers.{n}.mlp.{name}_proj" for n in (11, 28, 29) for name in ("gate", "up", "down")}
