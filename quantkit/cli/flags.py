"""Arguments and flags that several commands take."""

from typing import Annotated, Any

import typer

from quantkit.calibration.corpus import DEFAULT_CONTEXT, DEFAULT_WINDOWS
from quantkit.core.sizes import DEFAULT_MAX_MEMORY


def size_option(help: str) -> Any:
    return typer.Option(metavar="SIZE", help=help)


def percent_option(help: str) -> Any:
    def parse(text: str) -> float:
        try:
            return float(text.removesuffix("%"))
        except ValueError:
            raise typer.BadParameter(f"give a percentage such as 5 or 0.5%, not {text!r}.") from None

    return typer.Option(metavar="PERCENT", parser=parse, help=help)


TEXT_HELP = "UTF-8 text to score. Without it, a short smoke check is run."
Src = Annotated[
    str,
    typer.Argument(
        metavar="SRC", help="A folder, a .safetensors, .bin or .gguf file, or a hub id: OWNER/MODEL[:GGUF][@REVISION]."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
Lora = Annotated[
    str | None, typer.Option(metavar="ADAPTER", help="Merge this PEFT adapter, a folder or a hub id, into SRC.")
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="SRC's branch, tag or commit on the hub.")]
Token = Annotated[
    str | None, typer.Option("--token", metavar="TOKEN", help="Hub token, in place of HF_TOKEN or a login.")
]
MaxBuffers = Annotated[str | None, size_option(f"Limit on host and GPU buffers.  [default: {DEFAULT_MAX_MEMORY}]")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page with a heat map of the error.")]
CalibrationWindows = Annotated[
    int | None, typer.Option(metavar="N", help=f"Calibration windows to use.  [default: {DEFAULT_WINDOWS}]")
]
CalibrationContext = Annotated[
    int | None, typer.Option(metavar="N", help=f"Tokens in each calibration window.  [default: {DEFAULT_CONTEXT}]")
]
WeightsOnly = Annotated[
    bool, typer.Option("--weights-only", help="Do not quantize activations, although an engine would.")
]
