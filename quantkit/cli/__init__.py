"""The command line: the typer app with its usage examples, and `main`, which sets up and ends the process."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import quantkit
from quantkit.cli import commands
from quantkit.cli.usage import StrictCommand, StrictGroup

_EXIT_INTERRUPTED = 130
_FIRST_EXAMPLES = [
    "convert HuggingFaceTB/SmolLM2-135M-Instruct out --to ct-fp8",
    "perplexity out --baseline HuggingFaceTB/SmolLM2-135M-Instruct",
    "convert --help",
]
_EXAMPLES_BY_COMMAND: dict[Callable[..., None], list[str]] = {
    commands.convert: [
        "convert model out --to fp8-block:ue8m0 --dry-run",
        "convert model out.gguf --to gguf:q4_k_m",
        "convert model fit.gguf --to gguf --size 4.5GB",
        "convert model release --to gguf:q8_0 --to ct-fp8 --check",
    ],
    commands.inspect: ["inspect HuggingFaceTB/SmolLM2-135M-Instruct"],
    commands.validate: ["validate out --engine vllm --tp 2"],
    commands.perplexity: ["perplexity out --baseline model --text text.txt --windows 8"],
    commands.generate: ['generate out --prompt "Name three rivers."'],
    commands.imatrix: ["imatrix model imatrix.gguf --text text.txt"],
    commands.diff: ["diff model out --html errors.html"],
    commands.formats: [],
}


def _epilog(lines: list[str]) -> str | None:
    """Format usage examples for the end of a help page. Click does not rewrap a paragraph that starts with \\b."""
    return "\n".join(["\b", "For example:", *(f"  quantkit {line}" for line in lines)]) if lines else None


app = typer.Typer(
    cls=StrictGroup,
    help="Convert LLM checkpoints between formats, as fast as copying them.",
    epilog=_epilog(_FIRST_EXAMPLES),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _lines in _EXAMPLES_BY_COMMAND.items():
    app.command(cls=StrictCommand, epilog=_epilog(_lines))(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Importing torch and parsing headers make millions of objects that live until exit, so run the GC less often.
    gc.set_threshold(1_000_000)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP; keep it ignored
            signal.signal(number, signal.default_int_handler)  # clean up as Ctrl-C does
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # finding them reads every package's metadata
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="quantkit")
    except SystemExit as stopped:
        if not (isinstance(stopped.code, int) and ("torch" in sys.modules or stopped.code == _EXIT_INTERRUPTED)):
            raise
        # Skip Python's shutdown, since the output is already fsynced. Tearing down torch and CUDA takes most of a
        # second, and after an interrupt Python would wait for every pending request to the hub.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(stopped.code)
