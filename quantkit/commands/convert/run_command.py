"""The shell command that serves an output."""

import shlex
from pathlib import Path

from quantkit.commands.convert.report import ConvertReport
from quantkit.core.engines import LLAMA_CPP, MLX_LM, SGLANG, VLLM
from quantkit.formats.gguf.projector.naming import PREFIX

_COMMANDS = {
    LLAMA_CPP: "llama-server -m",
    VLLM: "vllm serve",
    SGLANG: "python -m sglang.launch_server --model-path",
    MLX_LM: "mlx_lm.server --model",
}


def run_command(report: ConvertReport, folder: Path) -> str | None:
    """Return the command for the first server that loads the output, as it would be typed in `folder`."""
    if not (engine := next((each for each in _COMMANDS if each in report.engines), None)):
        return None

    def spell(path: Path) -> str:
        return shlex.quote(f"./{path.relative_to(folder)}" if path.is_relative_to(folder) else str(path))

    path = Path(report.path)
    projectors = (path.with_name(file.name) for file in report.files if file.name.startswith(PREFIX))
    return " ".join(
        [_COMMANDS[engine], spell(path), *(f"--mmproj {spell(each)}" for each in projectors if each != path)]
    )
