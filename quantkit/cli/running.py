"""The commands that run a model."""

from typing import Annotated

import typer

import quantkit
from quantkit.cli import flags, screens
from quantkit.cli.results import reporting_errors, show
from quantkit.commands.imatrix import DEFAULT_FILE
from quantkit.runner.text import DEFAULT_CONTEXT, FULL


def perplexity(
    src: flags.Src,
    text: Annotated[str | None, typer.Option(metavar="FILE", help=flags.TEXT)] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="SRC", help="Compare with this checkpoint: increase, KL and top token.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help=f"Tokens in each window.  [default: {DEFAULT_CONTEXT[FULL]}]")
    ] = None,
    windows: Annotated[int | None, typer.Option(metavar="N", help="Score only the first N windows.")] = None,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="full, or llama.cpp: the second halves of windows of 512.")
    ] = FULL,
    weights_only: flags.WeightsOnly = False,
    max_increase: Annotated[float | None, flags.percent("Fail if perplexity rises more over the baseline's.")] = None,
    device: flags.Device = "auto",
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Stream one layer at a time within this much memory.")
    ] = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Score a checkpoint on a text, as an engine would serve it."""
    with reporting_errors(as_json), screens.progress_bar("scoring", in_bytes=False) as progress:
        report = quantkit.perplexity(
            src,
            text=text,
            baseline=baseline,
            context=context,
            windows=windows,
            protocol=protocol,
            weights_only=weights_only,
            max_increase=max_increase,
            device=device,
            max_memory=max_memory,
            revision=revision,
            token=token,
            progress=progress,
        )
    show(report, as_json, screens.show_quality)


def generate(
    src: flags.Src,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The user's turn, or with --raw the text to continue.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many new tokens.")] = 256,
    weights_only: flags.WeightsOnly = False,
    device: flags.Device = "auto",
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Weights that do not fit are read again for every token.")
    ] = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Answer a prompt, taking the likeliest token each time."""
    with reporting_errors(), screens.progress_bar("generating", in_bytes=False) as progress:
        report = quantkit.generate(
            src,
            prompt,
            system=system,
            raw=raw,
            max_tokens=max_tokens,
            weights_only=weights_only,
            device=device,
            max_memory=max_memory,
            revision=revision,
            token=token,
            progress=progress,
        )
    show(report, as_json, screens.show_generation)


def imatrix(
    src: flags.Src,
    text: Annotated[str, typer.Option(metavar="FILE", help="Text, or JSON Lines with text or chat messages.")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The file to write.")] = DEFAULT_FILE,
    windows: flags.SampleWindows = None,
    context: flags.SampleContext = None,
    device: flags.Device = "auto",
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Weights that do not fit are read again for every batch.")
    ] = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an importance matrix.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write an importance matrix for llama-quantize or convert."""
    with reporting_errors(), screens.progress_bar("measuring", in_bytes=False) as progress:
        report = quantkit.imatrix(
            src,
            dst,
            text=text,
            windows=windows,
            context=context,
            device=device,
            max_memory=max_memory,
            revision=revision,
            token=token,
            overwrite=overwrite,
            progress=progress,
        )
    show(report, as_json, screens.show_imatrix)
