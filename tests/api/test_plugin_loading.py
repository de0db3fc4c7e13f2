"""Plugins that are missing, broken or in conflict with each other."""

import json
import sys

import pytest
from typer.testing import CliRunner

import quantkit
from quantkit.cli import app
from quantkit.core import plugins
from tests.support import tiny

VALID = """
from quantkit import api
QUANTKIT_API = 1

class Mine(api.FolderFormat):
    name, summary, writable = "mine", "Mine.", False

    def open(self, source):
        return api.Folder(source).checkpoint(self.name)

@api.hookimpl
def quantkit_formats():
    return [Mine()]
"""
BROKEN = {
    "No module named 'absent_dependency'": "import absent_dependency",
    "SyntaxError": "def",
    "SystemExit": "raise SystemExit(3)",
    "QUANTKIT_API = 1": VALID.replace("QUANTKIT_API = 1", ""),
    "needs plugin API 2": VALID.replace("API = 1", "API = 2"),
    "none of quantkit's hooks": VALID.replace("quantkit_formats", "quantkit_format"),
    "surplus": VALID.replace("quantkit_formats()", "quantkit_formats(surplus)"),
    "ZeroDivisionError": VALID.replace("[Mine()]", "[1 / 0]"),
    "not an instance of Format": VALID.replace("[Mine()]", "[Mine]"),
    "letters, digits and hyphens": VALID.replace('"mine"', '"my:format"'),
    "quantkit has that name": VALID.replace('"mine"', '"INT8"'),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def run(name, code, version="1.0"):
        modules.append(module := f"plugin_{name}")
        site = tmp_path / f"site{len(modules)}"
        (metadata := site / f"acme_{name}-{version}.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: acme-{name}\nVersion: {version}\n")
        (metadata / "entry_points.txt").write_text(f"[quantkit]\n{name} = {module}\n")
        (site / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(site)
        plugins.clear_cache()

    yield run
    for module in modules:
        sys.modules.pop(module, None)
    plugins.clear_cache()


@pytest.fixture
def mine(tmp_path):
    return tiny.save(tmp_path / "mine", tiny.llama(), quantization_config={"quant_method": "mine"})


@pytest.mark.slow
@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_plugin_is_named_and_the_other_formats_work(install, llama, convert, cause):
    install("bad", BROKEN[cause])
    install("good", VALID.replace("mine", "other"))
    with pytest.warns(quantkit.PluginWarning, match="acme-bad 1.0") as caught:
        packages = {each.name: each.package for each in quantkit.formats()}
    [message] = (str(each.message) for each in caught)
    assert cause in message
    assert (packages["int8"], packages["other"], "mine" in packages) == ("quantkit", "acme-good", False)
    folder, report = convert(llama, "int8")
    assert report.warnings == [message]
    assert quantkit.inspect(folder).format == "int8"


def test_an_unknown_format_error_names_the_broken_plugin(install, llama, mine, convert):
    install("bad", "import absent_dependency")
    with pytest.raises(quantkit.UsageError, match=r"no format 'mine'.*acme-bad"):
        convert(llama, "mine")
    with pytest.raises(quantkit.CheckpointError, match=r"quant_method 'mine'.*acme-bad"):
        quantkit.inspect(mine)
    result = CliRunner().invoke(app, ["formats", "--json"])
    assert (result.exit_code, "acme-bad" in result.stderr) == (0, True)
    assert "int8" in {each["name"] for each in json.loads(result.stdout)}


def test_a_name_that_two_plugins_claim_goes_to_neither(install, mine):
    install("first", VALID)
    assert quantkit.inspect(mine).format == "mine"
    install("second", VALID)
    with pytest.raises(quantkit.CheckpointError, match=r"acme-second 1\.0 and acme-first 1\.0 each provide"):
        quantkit.inspect(mine)


def test_a_plugin_that_fails_to_detect_does_not_hide_another(install, mine):
    install(
        "bad", VALID.replace('"mine"', '"early"').replace("def open", "def detect(self, source): 1 / 0\n    def open")
    )
    with pytest.raises(quantkit.CheckpointError, match=r"acme-bad 1\.0 failed in detecting early"):
        quantkit.inspect(mine)
    install("good", VALID)
    assert quantkit.inspect(mine).format == "mine"


def test_a_plugin_gets_a_scheme_that_a_built_in_format_cannot_read(install, llama8, tmp_path):
    source = tiny.save(
        tmp_path / "in",
        tiny.llama() | {f"{tiny.DOWN}.pre_quant_scale": tiny.randn(512)},
        quantization_config=tiny.BLOCK_FP8,
    )
    code = VALID.replace("def open", "def detect(self, source): return True\n    def open")
    taking = f"folder = api.Folder(source); folder.take('{tiny.DOWN}.pre_quant_scale', (), (512,)); return folder"
    install("greedy", code.replace("return api.Folder(source)", taking))
    assert (quantkit.inspect(source).format, quantkit.inspect(llama8).format) == ("mine", "fp8-block")


def test_no_plugin_is_imported_to_inspect_a_built_in_format(install, llama8, convert):
    file, _ = convert(tiny.save(llama8.with_name("for-gguf"), tiny.llama()), "gguf:bf16")
    install("slow", VALID)
    for source in (llama8, file):
        quantkit.inspect(source)
        quantkit.validate(source)
    assert "plugin_slow" not in sys.modules


def test_another_version_of_a_plugin_does_not_resume(install, mine, tmp_path):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    install("good", VALID)
    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(mine, tmp_path / "out", "fp32", max_memory="1MB", progress=interrupt)
    install("good", VALID, "1.1")
    assert quantkit.convert(mine, tmp_path / "out", "fp32").resumed_bytes == 0


def compressed(container, **weights):
    group = {"targets": ["Linear"], "weights": {"strategy": "group", "group_size": 32, **weights}}
    return {"quant_method": "compressed-tensors", "format": container, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "plugin"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 4}, "int4"),
        ({"w_bit": 4, "q_group_size": 128}, "int4"),
        (compressed("pack-quantized", num_bits=4), "int4"),
        (compressed("mxfp8-quantized", type="float", scale_dtype="torch.uint8"), "microscaling"),
        (compressed("mxfp4-pack-quantized", type="float", num_bits=4), "microscaling"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "microscaling"),
        ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}, "microscaling"),
        ({"quant_method": "mxfp4"}, "microscaling"),
    ],
)
def test_a_known_format_names_its_missing_plugin(without_plugins, tmp_path, config, plugin):
    codes = {f"{tiny.DOWN}.weight_packed": tiny.randn(256, 256).byte()}
    source = tiny.save(tmp_path / "in", tiny.llama() | codes, quantization_config=config)
    with pytest.raises(quantkit.CheckpointError, match=f"Install the plugin quantkit-{plugin}"):
        quantkit.inspect(source)
    assert f"quantkit-{plugin}" in quantkit.validate(source).findings[0].remedy


def test_a_known_target_names_its_missing_plugin(without_plugins, llama, convert):
    with pytest.raises(quantkit.UsageError, match="Install the plugin quantkit-microscaling"):
        convert(llama, "NVFP4")
