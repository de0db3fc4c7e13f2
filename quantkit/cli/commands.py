"""The program, and the commands that work on weights without running the model."""

import gc
import json
import os
import signal
import sys
import warnings
from functools import partial
from typing import Annotated

import typer

import quantkit
from quantkit.cli import flags, running, screens
from quantkit.cli.flags import AsJson, Src
from quantkit.cli.results import reporting_errors, show
from quantkit.errors import UsageError
from quantkit.order import MAX_INCREASE

app = typer.Typer(
    help="Convert LLM checkpoints between formats, as fast as copying them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def convert(
    src: Src,
    dst: Annotated[str, typer.Argument(metavar="DST", help="The folder to write, or a .gguf file.")],
    to: Annotated[
        str,
        typer.Option(
            metavar="FORMAT", help="Such as fp8-block, ct-fp8, int8, gguf:q4_k_m or bf16. See `quantkit formats`."
        ),
    ],
    option: Annotated[
        list[str] | None, typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the format.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave modules unquantized: a name, a glob or re:REGEX. Repeatable."),
    ] = None,
    device: Annotated[
        str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N, or GPUs as cuda:0,cuda:1.")
    ] = "auto",
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run on a Ray cluster with shared storage: HOST:PORT, auto or local."),
    ] = None,
    stream: Annotated[
        bool, typer.Option("--stream", help="Fetch a hub id's weights as they are needed, and store none.")
    ] = False,
    revision: flags.Revision = None,
    token: flags.Token = None,
    max_memory: flags.Buffers = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Limit on the weights in one file.  [default: 5GB; GGUF: none]")
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option(metavar="FILE", help="For GGUF: llama.cpp's importance matrix.")
    ] = None,
    calibrate: Annotated[
        str | None, typer.Option(metavar="FILE", help="Round against the activations of this text or JSON Lines file.")
    ] = None,
    calibration_windows: flags.SampleWindows = None,
    calibration_context: flags.SampleContext = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and exact size; write nothing.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint in DST, once the new one is whole.")
    ] = False,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Convert in spite of this error of `validate`. Repeatable.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Score the output against the source, and publish it only if it passes.")
    ] = False,
    text: flags.Text = None,
    context: flags.Context = None,
    windows: flags.Windows = None,
    max_increase: Annotated[
        float | None, flags.percent(f"The rise in perplexity that --check allows.  [default: {MAX_INCREASE:g}]")
    ] = None,
    html: flags.Html = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint in another format."""
    with (
        reporting_errors(as_json),
        screens.progress_bar("calibrating" if calibrate else "converting", in_bytes=True) as progress,
        screens.progress_bar("checking", in_bytes=False) as check_progress,
    ):
        report = quantkit.convert(
            src,
            dst,
            to,
            options=_parse_pairs(option or []),
            skip=skip or (),
            device=device,
            ray=ray,
            stream=stream,
            revision=revision,
            token=token,
            max_memory=max_memory,
            max_shard_size=max_shard_size,
            imatrix=imatrix,
            calibrate=calibrate,
            calibration_windows=calibration_windows,
            calibration_context=calibration_context,
            dry_run=dry_run,
            overwrite=overwrite,
            allow=allow or (),
            check=check,
            text=text,
            context=context,
            windows=windows,
            max_increase=max_increase,
            html=html,
            progress=progress,
            check_progress=check_progress,
        )
    show(report, as_json, partial(screens.show_conversion, dst=dst))


@app.command()
def inspect(
    src: Src,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every weight too.")] = False,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: AsJson = False,
) -> None:
    """Describe a checkpoint from its headers."""
    with reporting_errors():
        report = quantkit.inspect(src, tensors=tensors, revision=revision, token=token)
    show(report, as_json, screens.show_inspection)


@app.command()
def validate(
    src: Src,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Apply the rules of vllm, sglang, transformers or llama.cpp.")
    ] = None,
    tp: Annotated[int | None, typer.Option(metavar="N", help="Check that it divides over N GPUs.")] = None,
    deep: Annotated[bool, typer.Option("--deep", help="Read every value too, not only the headers.")] = False,
    device: flags.Device = "auto",
    max_memory: flags.Buffers = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: AsJson = False,
) -> None:
    """Find what would make a checkpoint fail to load, or load wrongly."""
    with reporting_errors(), screens.progress_bar("reading", in_bytes=True) as progress:
        report = quantkit.validate(
            src,
            engine=engine,
            tp=tp,
            deep=deep,
            device=device,
            max_memory=max_memory,
            revision=revision,
            token=token,
            progress=progress,
        )
    show(report, as_json, screens.show_validation)
    if not report.ok:
        raise typer.Exit(1)


app.command()(running.perplexity)
app.command()(running.generate)
app.command()(running.imatrix)


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: a folder, a file or a hub id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to compare with it, in any format.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, not only the worst.")] = False,
    device: flags.Device = "auto",
    max_memory: flags.Buffers = None,
    token: flags.Token = None,
    html: flags.Html = None,
    as_json: AsJson = False,
) -> None:
    """Measure the error between two checkpoints' weights."""
    with reporting_errors(), screens.progress_bar("comparing", in_bytes=True) as progress:
        report = quantkit.diff(a, b, device=device, max_memory=max_memory, token=token, html=html, progress=progress)
    show(report, as_json, partial(screens.show_diff, every_tensor=tensors))


@app.command()
def formats(as_json: AsJson = False) -> None:
    """List the installed formats and their options."""
    with reporting_errors(), warnings.catch_warnings(record=True) as problems:
        warnings.simplefilter("always", quantkit.PluginWarning)
        reports = quantkit.formats()
    if as_json:
        print(json.dumps([report.model_dump() for report in reports], indent=2))
    else:
        screens.show_formats(reports)
    screens.show_warnings([str(each.message) for each in problems])


def _parse_pairs(pairs: list[str]) -> dict[str, str]:
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"-o takes KEY=VALUE, such as block=64, not {pair!r}.")
        if key.strip() in options:
            raise UsageError(f"-o {key.strip()} is given twice. Give it once.")
        options[key.strip()] = value.strip()
    return options


_INTERRUPTED = 130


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
