"""Each command declares its flags, calls the Python function of the same name, and prints the report."""

import warnings
from functools import partial
from typing import Annotated, Any

import typer

import quantkit
from quantkit.cli import flags, screens
from quantkit.cli.screens import progress_bar, reporting_errors, show
from quantkit.commands.convert.args import DEFAULT_MAX_INCREASE, is_plain_rounding
from quantkit.commands.imatrix import DEFAULT_FILE
from quantkit.core.errors import UsageError
from quantkit.runner.text import DEFAULT_CONTEXT, FULL


def convert(
    src: flags.Src,
    dst: Annotated[
        str, typer.Argument(metavar="DST", help="The folder to write, or for one GGUF output a .gguf file.")
    ],
    to: Annotated[
        list[str],
        typer.Option(
            metavar="FORMAT",
            help="A format, such as ct-fp8, gguf:q4_k_m, int8 or bf16. See `quantkit formats`. Repeatable.",
        ),
    ],
    size: Annotated[
        list[str] | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            help="The best mix of types that fits, such as 4.5GB or 5bpw. For --to gguf, w4a16 and the like. "
            "Repeatable.",
        ),
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the types from a saved recipe, a GGUF file or an output.")
    ] = None,
    save_recipe: Annotated[str | None, typer.Option(metavar="FILE", help="Write the output's types as JSON.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the format. Repeatable."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave modules unquantized: a name, a glob or re:REGEX. Repeatable."),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Quantize linear layers that would be left out. Repeatable."),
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
    lora: flags.Lora = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    max_memory: flags.MaxBuffers = None,
    max_shard_size: Annotated[
        str | None, flags.size_option("Limit on the weights in one file.  [default: 5GB; GGUF: none]")
    ] = None,
    imatrix: Annotated[str | None, typer.Option(metavar="FILE", help="For GGUF: llama.cpp's imatrix file.")] = None,
    calibrate: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Text or chats for GPTQ, auto, or none for plain rounding. Repeatable."),
    ] = None,
    calibration_windows: flags.CalibrationWindows = None,
    calibration_context: flags.CalibrationContext = None,
    calibration_method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="gptq, or qep, which is slower and loses less.  [default: gptq]"),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The model's name in file names, GGUF keys and the card."),
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="ID", help="The hub id of a local source, for the model card.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and exact size; write nothing.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint in DST, once the new one is complete.")
    ] = False,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Convert despite this `validate` error. Repeatable.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Score the output against the source, and keep it only if it passes.")
    ] = False,
    text: Annotated[str | None, typer.Option(metavar="FILE", help=f"For --check: {flags.TEXT_HELP}")] = None,
    context: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"For --check: tokens in each window.  [default: {DEFAULT_CONTEXT[FULL]}]"),
    ] = None,
    windows: Annotated[int | None, typer.Option(metavar="N", help="For --check: score the first N windows.")] = None,
    max_increase: Annotated[
        float | None,
        flags.percent_option(f"The rise in perplexity that --check allows.  [default: {DEFAULT_MAX_INCREASE:g}]"),
    ] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="The KL divergence that --check allows.")] = None,
    html: flags.Html = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a checkpoint in another format, or in several."""
    is_calibrated = size or (calibrate and not is_plain_rounding(calibrate))
    with (
        reporting_errors(as_json),
        progress_bar("searching", in_bytes=False) as search_progress,
        progress_bar("calibrating" if is_calibrated else "converting", in_bytes=True) as progress,
        progress_bar("checking", in_bytes=False) as check_progress,
    ):
        report = quantkit.convert(
            src,
            dst,
            _one_or_list(to),
            size=_one_or_list(size) if size else None,
            recipe=recipe,
            save_recipe=save_recipe,
            options=_parse_options(option or []),
            skip=skip or (),
            include=include or (),
            device=device,
            ray=ray,
            stream=stream,
            lora=lora,
            revision=revision,
            token=token,
            max_memory=max_memory,
            max_shard_size=max_shard_size,
            imatrix=imatrix,
            calibrate=calibrate or None,
            calibration_windows=calibration_windows,
            calibration_context=calibration_context,
            calibration_method=calibration_method,
            name=name,
            base_model=base_model,
            dry_run=dry_run,
            overwrite=overwrite,
            allow=allow or (),
            check=check,
            text=text,
            context=context,
            windows=windows,
            max_increase=max_increase,
            max_kl=max_kl,
            html=html,
            progress=progress,
            search_progress=search_progress,
            check_progress=check_progress,
        )
    show(report, as_json, partial(screens.show_conversion, dst=dst))


def inspect(
    src: flags.Src,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every weight too.")] = False,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Describe a checkpoint from its headers."""
    with reporting_errors(as_json):
        report = quantkit.inspect(src, tensors=tensors, revision=revision, token=token)
    show(report, as_json, screens.show_inspection)


def validate(
    src: flags.Src,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Apply the rules of vllm, sglang, transformers or llama.cpp.")
    ] = None,
    tp: Annotated[int | None, typer.Option(metavar="N", help="Check tensor parallelism over N GPUs.")] = None,
    deep: Annotated[bool, typer.Option("--deep", help="Read every value too, not only the headers.")] = False,
    device: flags.Device = "auto",
    max_memory: flags.MaxBuffers = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Find why a checkpoint would fail to load, or load wrongly."""
    with reporting_errors(as_json), progress_bar("reading", in_bytes=True) as progress:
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


def perplexity(
    src: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="A folder, a file or a hub id. Several are compared in one table."),
    ],
    text: Annotated[str | None, typer.Option(metavar="FILE", help=flags.TEXT_HELP)] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="SRC", help="Compare with this checkpoint: increase, KL and top-1 agreement.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help=f"Tokens in each window.  [default: {DEFAULT_CONTEXT[FULL]}]")
    ] = None,
    windows: Annotated[int | None, typer.Option(metavar="N", help="Score only the first N windows.")] = None,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="full, or llama.cpp: the second halves of windows of 512.")
    ] = FULL,
    weights_only: flags.WeightsOnly = False,
    max_increase: Annotated[float | None, flags.percent_option("Fail if perplexity rises by more than this.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="Fail if the KL divergence is above this.")] = None,
    device: flags.Device = "auto",
    max_memory: Annotated[str | None, flags.size_option("Stream one layer at a time within this much memory.")] = None,
    lora: flags.Lora = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Score checkpoints on a text, as an engine would serve them."""
    with reporting_errors(as_json), progress_bar("scoring", in_bytes=False) as progress:
        report = quantkit.perplexity(
            _one_or_list(src),
            text=text,
            baseline=baseline,
            context=context,
            windows=windows,
            protocol=protocol,
            weights_only=weights_only,
            max_increase=max_increase,
            max_kl=max_kl,
            device=device,
            max_memory=max_memory,
            lora=lora,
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
    max_memory: Annotated[str | None, flags.size_option("Weights that do not fit are reread for every token.")] = None,
    lora: flags.Lora = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    as_json: flags.AsJson = False,
) -> None:
    """Answer a prompt with greedy decoding."""
    with reporting_errors(as_json), progress_bar("generating", in_bytes=False) as progress:
        report = quantkit.generate(
            src,
            prompt,
            system=system,
            raw=raw,
            max_tokens=max_tokens,
            weights_only=weights_only,
            device=device,
            max_memory=max_memory,
            lora=lora,
            revision=revision,
            token=token,
            progress=progress,
        )
    show(report, as_json, screens.show_generation)


def imatrix(
    src: flags.Src,
    text: Annotated[
        list[str], typer.Option(metavar="FILE", help="Text or chats, or auto, as for --calibrate. Repeatable.")
    ],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The file to write.")] = DEFAULT_FILE,
    windows: flags.CalibrationWindows = None,
    context: flags.CalibrationContext = None,
    device: flags.Device = "auto",
    max_memory: Annotated[str | None, flags.size_option("Weights that do not fit are reread for every batch.")] = None,
    lora: flags.Lora = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an importance matrix.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write an importance matrix for llama-quantize or convert."""
    with reporting_errors(as_json), progress_bar("measuring", in_bytes=False) as progress:
        report = quantkit.imatrix(
            src,
            dst,
            text=text,
            windows=windows,
            context=context,
            device=device,
            max_memory=max_memory,
            lora=lora,
            revision=revision,
            token=token,
            overwrite=overwrite,
            progress=progress,
        )
    show(report, as_json, screens.show_imatrix)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: a folder, a file or a hub id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to compare with it, in any format.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, not only the worst.")] = False,
    device: flags.Device = "auto",
    max_memory: flags.MaxBuffers = None,
    token: flags.Token = None,
    html: flags.Html = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure the error between two checkpoints' weights."""
    with reporting_errors(as_json), progress_bar("comparing", in_bytes=True) as progress:
        report = quantkit.diff(a, b, device=device, max_memory=max_memory, token=token, html=html, progress=progress)
    show(report, as_json, partial(screens.show_diff, every_tensor=tensors))


def formats(as_json: flags.AsJson = False) -> None:
    """List the installed formats and their options."""
    with reporting_errors(as_json), warnings.catch_warnings(record=True) as problems:
        warnings.simplefilter("always", quantkit.PluginWarning)
        reports = quantkit.formats()
    show(reports, as_json, screens.show_formats)
    screens.show_warnings([str(each.message) for each in problems])


def _one_or_list(values: list[str]) -> Any:
    return values[0] if len(values) == 1 else values


def _parse_options(pairs: list[str]) -> dict[str, str]:
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"-o takes KEY=VALUE, such as block=64, not {pair!r}.")
        if key.strip() in options:
            raise UsageError(f"-o {key.strip()} is given twice. Give it once.")
        options[key.strip()] = value.strip()
    return options
