"""The projector as a second file of the output: its name, type and settings, and when it is left out or replaced."""

import json
import os
import shutil
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import quantkit
from tests.support import gguf_models, language, llama_cpp, tiny, vision_models

pytestmark = pytest.mark.slow
BOTH = ["m.gguf", "mmproj-m.gguf"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return vision_models.generate("qwen25vl", tmp_path_factory.mktemp("source") / "vl")


def edited(source, folder, vision=(), **changes):
    config = tiny.config_of(shutil.copytree(source, folder))
    config["vision_config"].update(vision)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def keys_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_mixes_share_a_folder_and_a_dry_run_plans_both_files(source, tmp_path):
    planned = quantkit.convert(source, tmp_path, "gguf:q4_0", dry_run=True)
    assert os.listdir(tmp_path) == []
    report = quantkit.convert(source, tmp_path, "gguf:q4_0")
    assert planned.files == report.files
    assert [file.name for file in report.files] == ["mmproj-vl-Q4_0.gguf", "vl-Q4_0.gguf"]
    assert (report.dropped, report.options["mmproj"]) == ([], "f16")
    assert any("mmproj-vl-Q4_0.gguf" in note and "--mmproj" in note for note in report.notes)
    quantkit.convert(source, tmp_path, "gguf:bf16")
    for mix, expected in (("Q4_0", "F16"), ("BF16", "BF16")):
        types = gguf_models.types_of(tmp_path / f"mmproj-vl-{mix}.gguf")
        assert (types["v.blk.0.attn_q.weight"], types["v.patch_embd.weight"]) == (expected, "F32")


def test_a_split_model_has_one_projector(source, tmp_path):
    report = quantkit.convert(source, tmp_path / "m.gguf", "gguf", max_shard_size=200_000)
    assert len(report.files) > 2 and report.files[0].name == "mmproj-m.gguf"
    assert quantkit.diff(source, tmp_path).warnings == []
    quantkit.convert(source, tmp_path / "m.gguf", "gguf", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == BOTH


def test_overwrite_replaces_only_the_old_outputs_projector(source, tmp_path):
    other, out = shutil.copytree(source, tmp_path / "other"), tmp_path / "out"
    quantkit.convert(source, out / "m.gguf", "gguf")
    quantkit.convert(other, out / "m.gguf", "gguf", overwrite=True)
    assert keys_of(out / "mmproj-m.gguf")["general.name"] == "other"

    projector = contents(out)["mmproj-m.gguf"]
    report = quantkit.convert(source, out / "m.gguf", "gguf", overwrite=True, options={"mmproj": "none"})
    assert contents(out)["mmproj-m.gguf"] == projector and "mmproj=none" in report.dropped[0].reason
    assert [each.reason for each in quantkit.inspect(out).dropped] == ["it was not written with m.gguf"]

    foreign = gguf_models.rewritten(out / "mmproj-m.gguf", tmp_path / "foreign.gguf").read_bytes()
    for stranger in (projector, foreign, contents(out)["m.gguf"], b"notes"):
        (out / "mmproj-m.gguf").write_bytes(stranger)
        before = contents(out)
        with pytest.raises(quantkit.OutputError, match=r"mmproj-m\.gguf would be overwritten.*mmproj=none"):
            quantkit.convert(source, out / "m.gguf", "gguf", overwrite=True)
        assert contents(out) == before


def test_an_own_projector_needs_overwrite_too(source, tmp_path):
    quantkit.convert(source, tmp_path / "m.gguf", "gguf")
    (tmp_path / "m.gguf").unlink()
    with pytest.raises(quantkit.OutputError, match=r"mmproj-m\.gguf already exists"):
        quantkit.convert(source, tmp_path / "m.gguf", "gguf")


def test_an_interrupted_run_publishes_neither_file_and_resumes(source, tmp_path):
    def interrupt(done, total, *_):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(source, tmp_path / "a/m.gguf", "gguf", progress=interrupt)
    assert not list(tmp_path.glob("a/*.gguf"))
    assert quantkit.convert(source, tmp_path / "a/m.gguf", "gguf").resumed_bytes
    quantkit.convert(source, tmp_path / "b/m.gguf", "gguf")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_calibration_and_the_check_work(source, tmp_path):
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT)
    calibration = {"calibrate": text, "calibration_windows": 4, "calibration_context": 128}
    check = {"check": True, "text": text, "context": 64, "windows": 2, "max_increase": 50}
    report = quantkit.convert(
        source, tmp_path / "out/m.gguf", "gguf", options={"mmproj": "q8_0"}, **calibration, **check
    )
    assert report.calibration.calibrated >= 14 and report.check.passed
    difference = quantkit.diff(source, tmp_path / "out")
    assert difference.warnings == [] and difference.tensors[0].relative_error < 0.05


def test_an_importance_matrix_is_measured_for_the_language_model(source, tmp_path):
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT)
    measured = quantkit.imatrix(source, file := tmp_path / "imatrix.gguf", text=text, context=64, windows=2)
    assert measured.entries >= 14
    report = quantkit.convert(source, tmp_path / "m.gguf", "gguf:q4_0", imatrix=file, dry_run=True)
    assert not any("imatrix" in each for each in report.warnings)


def test_a_damaged_or_foreign_projector_in_a_folder(source, tmp_path):
    quantkit.convert(source, (out := tmp_path / "out") / "m.gguf", "gguf")
    ours = (out / "mmproj-m.gguf").rename(tmp_path / "ours.gguf")
    gguf_models.rewritten(ours, out / "mmproj-F16.gguf")
    assert "only the projectors that it wrote" in quantkit.inspect(out).dropped[0].reason
    gguf_models.rewritten(ours, out / "mmproj-m.gguf", lambda name: name != "mm.2.bias")
    assert [each.code for each in quantkit.validate(out).findings] == ["missing-tensor"]
    (out / "mmproj-m.gguf").write_bytes(ours.read_bytes()[:-100])
    assert [each.severity for each in quantkit.validate(out).findings] == ["error"]


@pytest.mark.parametrize(
    ("vision", "words"),
    [
        ({"window_size": 56}, "always uses 112"),
        ({"fullatt_block_indexes": [0, 2]}, "fixed interval"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "axial", "rope_theta": 100.0}}, "always uses 10000"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_differently_is_left_out(source, vision, words, tmp_path):
    folder = edited(source, tmp_path / "in", vision)
    report = quantkit.convert(folder, tmp_path / "m.gguf", "gguf", dry_run=True)
    assert len(report.files) == 1 and any(words in each and "language model alone" in each for each in report.warnings)
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.convert(folder, tmp_path / "m.gguf", "gguf", options={"mmproj": "f16"})


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("idefics3", {}, "each image twice"),
        ("gemma4", {"use_bidirectional_attention": None}, "would attend to later ones"),
        ("qwen3vl", {"rope_parameters": {"rope_theta": 300.0, "mrope_section": [16, 8, 8]}}, "mrope_section"),
        ("qwen35", {"rope_parameters": {"rope_theta": 300.0, "mrope_section": [4, 2, 2]}}, "mrope_section"),
    ],
)
def test_a_projector_is_refused_if_llama_cpp_would_treat_images_differently(name, text, words, tmp_path):
    config = tiny.config_of(folder := vision_models.generate(name, tmp_path / "in"))
    config["text_config"] |= text
    (folder / "config.json").write_text(json.dumps(config))
    plan = partial(quantkit.convert, folder, tmp_path / "m.gguf", "gguf", dry_run=True)
    with pytest.raises(quantkit.CheckpointError, match=f"{words}.*mmproj=none.*--allow model-differs"):
        plan()
    allowed, alone = plan(allow=["model-differs"]), plan(options={"mmproj": "none"})
    assert len(allowed.files) == 2 and any(words in each for each in allowed.warnings)
    assert len(alone.files) == 1 and not any(words in each for each in alone.warnings)


def test_an_unknown_tower_and_an_audio_tower_are_named(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "in")
    tensors = tiny.load(folder)
    save_file(tensors | {"audio_tower.proj.weight": tensors["lm_head.weight"].clone()}, folder / "model.safetensors")
    report = quantkit.convert(folder, tmp_path / "m.gguf", "gguf", dry_run=True, allow=["unexpected-tensor"])
    assert len(report.files) == 2 and [each.reason for each in report.dropped] == ["quantkit writes no audio projector"]
    folder = edited(source, tmp_path / "new", model_type="new_vl", architectures=None)
    report = quantkit.convert(folder, tmp_path / "m.gguf", "gguf", dry_run=True)
    assert len(report.files) == 1 and "the tower of the model type 'new_vl'" in report.dropped[0].reason


@pytest.mark.parametrize(
    ("root", "head", "layers"),
    [
        ("llm.model.", "llm.", "layers"),
        ("model.model.", "", "layers"),
        ("model.text_model.", "", "layers"),
        ("language_model.model.", "language_model.", "blocks"),
    ],
)
def test_a_language_model_is_found_under_any_prefix(root, head, layers, tmp_path):
    plain = gguf_models.generate("qwen2", tmp_path / "plain")
    wrapped = shutil.copytree(plain, tmp_path / "wrapped")
    tensors = {
        (head + name if "lm_head" in name else root + name[6:].replace("layers", layers)): tensor
        for name, tensor in tiny.load(plain).items()
    }
    tower = "vision_encoder.weight" if root == "model.model." else "merger.weight"
    save_file(tensors | {tower: torch.ones(4, 4)}, wrapped / "model.safetensors")
    config = {"model_type": "new_vl", "architectures": ["NewForCausalLM"], "llm_config": tiny.config_of(plain)}
    (wrapped / "config.json").write_text(json.dumps(config))
    report = quantkit.convert(wrapped, tmp_path / "m.gguf", "gguf:bf16")
    assert [each.name for each in report.dropped] == [tower]
    difference = quantkit.diff(plain, tmp_path / "m.gguf")
    assert (difference.relative_error, difference.warnings) == (0, [])


def test_requests_that_make_no_sense_are_refused(source, llama, tmp_path):
    with pytest.raises(quantkit.UsageError, match="named like a projector"):
        quantkit.convert(source, tmp_path / "mmproj-m.gguf", "gguf")
    with pytest.raises(quantkit.UsageError, match="no vision tower"):
        quantkit.convert(llama, tmp_path / "m.gguf", "gguf", options={"mmproj": "f16"})


@pytest.mark.parametrize(
    ("files", "mean", "std", "pixels"),
    [
        (
            {"preprocessor": {"image_mean": 0.1, "image_std": 0.2, "min_pixels": 3136, "max_pixels": 12845056}},
            0.1,
            0.2,
            (3136, 4096 * 28 * 28),
        ),
        (
            {
                "preprocessor": {"image_mean": 0.1},
                "processor": {
                    "image_processor": {
                        "image_mean": 0.3,
                        "image_std": 0.4,
                        "size": {"shortest_edge": 784, "longest_edge": 7840},
                    }
                },
            },
            0.3,
            0.4,
            (784, 7840),
        ),
        ({"preprocessor": {"do_normalize": False, "rescale_factor": 2 / 255}, "processor": {}}, 0, 0.5, (None, None)),
        ({}, 0.48145466, 0.26862954, (None, None)),
    ],
)
def test_the_image_processors_settings(source, files, mean, std, pixels, tmp_path):
    (shutil.copytree(source, folder := tmp_path / "in") / "preprocessor_config.json").unlink()
    for name, settings in files.items():
        (folder / f"{name}_config.json").write_text(json.dumps(settings))
    report = quantkit.convert(folder, tmp_path / "m.gguf", "gguf:bf16")
    keys = keys_of(tmp_path / "mmproj-m.gguf")
    assert [keys[f"clip.vision.image_{x}"][0] for x in ("mean", "std")] == pytest.approx([mean, std])
    assert tuple(keys.get(f"clip.vision.image_{x}_pixels") for x in ("min", "max")) == pixels
    assert any("no preprocessor_config.json" in each for each in report.warnings) == (not files)


@pytest.mark.parametrize("content", ["", '{"image_mean": [0.5, null, 0.5]}', '{"size": {"longest_edge": "n/a"}}'])
def test_a_damaged_processor_file_is_refused(source, content, tmp_path):
    (shutil.copytree(source, folder := tmp_path / "in") / "preprocessor_config.json").write_text(content)
    with pytest.raises(quantkit.CheckpointError, match=r"preprocessor_config\.json.*Fix that file.*mmproj=none"):
        quantkit.convert(folder, tmp_path / "m.gguf", "gguf")
    quantkit.convert(folder, tmp_path / "m.gguf", "gguf", dry_run=True, options={"mmproj": "none"})


def test_a_flat_config_as_published_gives_the_same_model(source, tmp_path):
    config = tiny.config_of(folder := shutil.copytree(source, tmp_path / "flat/vl"))
    text = config.pop("text_config")
    del text["rope_parameters"], text["layer_types"]
    flat = text | config | {"rope_theta": 300.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 5, 7]}}
    (folder / "config.json").write_text(json.dumps(flat))
    for name, each in (("a", source), ("b", folder)):
        quantkit.convert(each, tmp_path / name / "m.gguf", "gguf:bf16")
    for name in BOTH:
        keys = (keys_of(tmp_path / each / name) for each in "ab")
        first, second = ({key: value for key, value in each.items() if "quantkit." not in key} for each in keys)
        assert first == second
    assert quantkit.diff(folder, tmp_path / "b").warnings == []


def test_llama_mtmd_cli_describes_an_image_with_smolvlm(smolvlm, tmp_path):
    processor = json.loads((smolvlm / "preprocessor_config.json").read_text())
    folder = shutil.copytree(smolvlm, tmp_path / "in", copy_function=lambda old, new: os.symlink(old, new))
    (folder / "preprocessor_config.json").unlink()  # one tile is much quicker than sixteen
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"size": {"longest_edge": 512}}))
    quantkit.convert(folder, tmp_path / "m.gguf", "gguf:q8_0", allow=["model-differs"])
    y, x = np.mgrid[-128:128, -128:128]
    pixels = np.where((x**2 + y**2 < 80**2)[..., None], (220, 0, 0), 255).astype(np.uint8)
    (image := tmp_path / "image.ppm").write_bytes(b"P6 256 256 255\n" + pixels.tobytes())
    files = "-m", tmp_path / "m.gguf", "--mmproj", tmp_path / "mmproj-m.gguf", "--image", image
    settings = "-n", 24, "--temp", 0, "-c", 1024, "-t", 1, "--no-warmup"
    answer = llama_cpp.run("llama-mtmd-cli", *files, "-p", "Describe this image.", *settings).stdout.lower()
    assert "red" in answer and "circle" in answer
