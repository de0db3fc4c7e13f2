"""vLLM's, SGLang's and transformers' own loaders judge every safetensors format, and `validate` must agree."""

import os
import re
import shlex
from contextlib import closing
from functools import cache
from itertools import product

import pytest
from typer.testing import CliRunner

import quantkit
from quantkit.cli import app
from quantkit.core.engines import ENGINES
from quantkit.testing.model import write_text
from tests import ROOT
from tests.support.engines import client, models

pytestmark = pytest.mark.slow

FORMATS = [
    to for each in quantkit.formats() if each.writable and each.name not in ("gguf", "mlx") for to in each.variants
]
CASES = [
    *product(["llama", "qwen3-moe", "deepseek-v3", "qwen2.5-vl"], [256, 192], [FORMATS]),
    ("qwen3", 192, FORMATS),
    ("kimi-linear", 256, FORMATS),
    ("gemma3", 256, FORMATS),
    # These differ from the above in how their experts or mixers are found, which few formats suffice to show.
    ("granitemoe", 256, ["ct-fp8:channel", "mxfp4"]),
    ("granite4", 256, ["ct-fp8:tensor", "fp8-block", "nvfp4:w4a4", "w4a16"]),
    ("gpt-oss", 256, ["fp8-block", "int8", "mxfp4"]),
    ("gemma4", 256, ["ct-fp8:channel", "fp8-block --skip experts"]),
    ("llama4", 256, ["ct-fp8:channel", "fp8-block"]),
    ("qwen3-vl-moe", 256, ["fp8-block"]),
    ("mistral4", 256, ["ct-fp8:channel"]),
    ("lfm2", 256, ["ct-fp8:channel --skip out_proj"]),
    ("falcon-h1", 256, ["ct-fp8:channel --skip out_proj --skip self_attn"]),
    ("nemotron-h", 256, ["ct-fp8:channel"]),
]
# Mixed types, as --size chooses them, by their value of `-o types`.
MIXES = [
    ("llama", ["w4a16 q_proj=w8a16,down_proj=bf16", "nvfp4 mlp=w8a16,o_proj=bf16", "ct-fp8:channel v_proj=bf16"]),
    ("qwen3-moe", ["w4a16 experts=w8a16", "w4a16 self_attn=w8a16"]),
    ("deepseek-v3", ["w4a16 self_attn=w8a16,shared_experts=w8a16"]),
    ("qwen2.5-vl", ["w4a16 up_proj=w8a16,o_proj=w8a16"]),
    ("gemma3", ["w4a16 k_proj=w8a16"]),
]
# SGLang has no class for the first, and does not load the others' tiny models even unquantized.
NOT_LOADED = {"sglang": ["mistral4", "falcon-h1", "nemotron-h"]}

# Every output that a loader does not read right, as patterns of "model width format". No layout serves all of these.
EXPERTS = "(qwen3-moe|deepseek-v3|kimi-linear)"
STACKED = "(granite.*|gemma4|qwen3-vl-moe|mistral4)"
NOT_FOR = {
    "vllm": [r"\S+ 192 (fp8-block.*|ct-fp8:block)", rf"{EXPERTS} 192 int8:w8a16", "granite4 256 nvfp4:w4a4"],
    "sglang": [
        r"llama \d+ fp8-block.*",
        r"\S+ \d+ mxfp8",
        rf"{EXPERTS} \d+ int8",
        r"(qwen3-moe|kimi-linear) \d+ mxfp4",
        rf"{EXPERTS} 192 nvfp4.*",
        "gpt-oss 256 (fp8-block|int8)",
    ],
    "transformers": [
        rf"{EXPERTS} \d+ (ct-fp8:block|int8|mxfp8|nvfp4.*)",
        r"kimi-linear \d+ (int8:w8a16|mxfp4|w4a16)",
        rf"{STACKED} \d+ \S+",
        "gpt-oss 256 (fp8-block|int8)",
        "llama4 256 fp8-block",
    ],
}


def loads_right(outcome, to):
    """The limits are about twice the error of rounding. A scale that is lost or misplaced gives far more."""
    weights, logits = (0.35, 0.7) if "4" in to else (0.07, 0.25)
    return outcome.error < weights and outcome.logits_error < logits


@pytest.fixture(scope="module", params=NOT_FOR)
def engine(request):
    if request.param != "transformers" and not os.environ.get(client.VARIABLE):
        pytest.skip(f"needs {client.VARIABLE}, a Python with the engines that .ci/engines installs")
    return request.param


@pytest.fixture(scope="module")
def judge(engine, tmp_path_factory):
    if engine == "transformers":
        yield client.judge_in_transformers
    else:
        with closing(client.Engine(engine, tmp_path_factory.mktemp(engine) / "log.txt")) as process:
            yield process.judge


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns the source, the output and its report for a model, a width and the arguments after `--to`."""
    root = tmp_path_factory.mktemp("engines")
    calibration = {
        "int8": {"calibrate": "none"},  # smoothing changes the weights on purpose, and nothing of their layout
        "nvfp4:w4a4": {"calibrate": write_text(root), "calibration_windows": 4, "calibration_context": 256},
    }

    @cache
    def convert(model, width, to):
        if not (source := root / f"{model}-{width}").exists():
            models.write(source, models.CONFIGS[model](width))
        folder = root / f"{model}-{width}-{to}"
        to, *skip = to.split(" --skip ")
        to, *types = to.split()
        arguments = {"options": {"types": types[0]}} if types else calibration.get(to, {})
        return source, folder, quantkit.convert(source, folder, to, skip=skip, device="cpu", **arguments)

    return convert


@pytest.mark.parametrize(("model", "width", "formats"), CASES, ids=[f"{model}-{width}" for model, width, _ in CASES])
def test_validate_and_convert_agree_with_the_loader(engine, judge, converted, model, width, formats):
    if model in NOT_LOADED.get(engine, ()):
        pytest.skip(f"{engine} does not load this model unquantized")
    name, found, expected = ENGINES[engine], {}, {}
    for to in formats:
        source, folder, report = converted(model, width, to)
        outcome = judge(source, folder)
        print(to, outcome)
        warnings = [each for each in report.warnings if re.match(f"This output is not for [^:]*{name}", each)]
        found[to] = loads_right(outcome, to), quantkit.validate(folder, engine=engine).ok, not warnings
        expected[to] = (not any(re.fullmatch(each, f"{model} {width} {to}") for each in NOT_FOR[engine]),) * 3
        for warning in warnings:
            advised = re.search(rf"For {name}, convert with `--to ([^`]+)`", warning)[1]
            assert loads_right(judge(source, converted(model, width, advised)[1]), advised), warning
    assert found == expected


@pytest.mark.parametrize(("model", "mixes"), MIXES, ids=[model for model, _ in MIXES])
def test_mixed_types_load_right(engine, judge, converted, model, mixes):
    for to in mixes:
        source, folder, report = converted(model, 256, to)
        assert len(set(report.types.values())) > 1
        assert loads_right(outcome := judge(source, folder), to), (to, outcome)
        assert quantkit.validate(folder, engine=engine).ok


def test_experts_whose_type_differs_by_layer_load_in_the_servers_alone(engine, judge, tmp_path):
    config = models.CONFIGS["qwen3-moe"](256)
    config.num_hidden_layers = 2
    models.write(source := tmp_path / "source", config)
    report = quantkit.convert(source, out := tmp_path / "out", "w4a16", options={"types": "1.mlp.experts=w8a16"})
    is_warned = any(each.startswith(f"This output is not for {ENGINES[engine]}") for each in report.warnings)
    found = loads_right(judge(source, out), "w4a16"), quantkit.validate(out, engine=engine).ok, not is_warned
    assert found == (engine != "transformers",) * 3


@pytest.mark.real
def test_the_first_command_of_the_readme_gives_a_model_that_loads_right(engine, judge, smollm2, tmp_path):
    command = re.search(r"quantkit (convert .*)", (ROOT / "README.md").read_text("utf-8"))[1]
    _, model, _, *flags = shlex.split(command)
    assert model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = CliRunner().invoke(app, ["convert", str(smollm2), str(folder := tmp_path / "out"), *flags])
    assert result.exit_code == 0, result.output
    assert "warning" not in result.output
    to = flags[flags.index("--to") + 1]
    assert loads_right(outcome := judge(smollm2, folder), to), outcome
    assert quantkit.validate(folder, engine=engine).ok
