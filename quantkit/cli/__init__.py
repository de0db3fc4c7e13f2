"""The program: its commands with their examples, and the process that they run in."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import quantkit
from quantkit.cli import commands, running

_INTERRUPTED = 130
_FIRST_STEPS = [
    "convert HuggingFaceTB/SmolLM2-135M-Instruct out --to fp8-block",
    "perplexity out --baseline HuggingFaceTB/SmolLM2-135M-Instruct",
    "convert --help",
]
_COMMANDS: dict[Callable[..., None], list[str]] = {
    commands.convert: [
        "convert model out --to fp8-block:ue8m0 --dry-run",
        "convert model out.gguf --to gguf:q4_k_m",
        "convert model out --to int8 --calibrate text.txt --check",
    ],
    commands.inspect: ["inspect HuggingFaceTB/SmolLM2-135M-Instruct"],
    commands.validate: ["validate out --engine vllm --tp 2"],
    running.perplexity: ["perplexity out --baseline model --text text.txt --windows 8"],
    running.generate: ['generate out --prompt "Name three rivers."'],
    running.imatrix: ["imatrix model imatrix.gguf --text text.txt"],
    commands.diff: ["diff model out --html errors.html"],
    commands.formats: [],
}


def _examples(lines: list[str]) -> str | None:
    """A paragraph that starts with \\b is not wrapped."""
    return "\n".join(["\b", "For example:", *(f"  quantkit {line}" for line in lines)]) if lines else None


app = typer.Typer(
    help="Convert LLM checkpoints between formats, as fast as copying them.",
    epilog=_examples(_FIRST_STEPS),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _lines in _COMMANDS.items():
    app.command(epilog=_examples(_lines))(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Importing torch and parsing headers make millions of objects that live to the end: collect less often.
    gc.set_threshold(1_000_000)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)  # clean up as after Ctrl-C
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them reads every package's metadata
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="quantkit")
    except SystemExit as ending:
        if not (isinstance(ending.code, int) and ("torch" in sys.modules or ending.code == _INTERRUPTED)):
            raise
        # The output is synced. Tearing down torch and CUDA would only add most of a second, and after an
        # interrupt Python would wait for every request to the hub.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code)
