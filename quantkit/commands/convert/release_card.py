"""The model card of a release, with a plot of KL against size. Neither names a local folder."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantkit.calibration.corpus import DEFAULT_WINDOWS, GPTQ
from quantkit.commands.convert.args import DEFAULT_MAX_INCREASE
from quantkit.commands.convert.plan import Plan, model_name
from quantkit.commands.convert.report import ConvertReport, release_table
from quantkit.commands.convert.run_command import run_command
from quantkit.commands.kl_plot import Point, plot_kl
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import OutputError
from quantkit.core.version import __version__
from quantkit.executor.output.disk import write_whole
from quantkit.formats.gguf.card_keys import card_of_keys
from quantkit.io.containers.gguf import Header
from quantkit.io.files import CARD, read_whole
from quantkit.io.model_card import read_card
from quantkit.io.side_files import is_licence

PLOT = "kl.svg"
CARD_FILES = CARD, PLOT
_KEPT = "license", "license_name", "license_link", "pipeline_tag"
_FILE_TAGS = "safetensors", "pytorch", "onnx", "transformers.js", "openvino", "coreml", "tensorboard", "gguf", "mlx"
"""These say which files the source's repository has, and so are not true of a release."""


def _seal(content: bytes) -> bytes:
    return b"<!-- quantkit %s -->\n" % hashlib.sha256(content).hexdigest()[:16].encode()


def is_unedited(path: Path) -> bool:
    """Whether quantkit wrote the file, and nobody has changed it since. Its last line is a digest of the others."""
    content = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
    return content.endswith(_seal(content[: -len(_seal(b""))]))


def write_card(folder: Path, plans: Sequence[Plan], outputs: Sequence[ConvertReport]) -> list[str]:
    """Write the card, the plot and the source's licence files. Return warnings."""
    from huggingface_hub import ModelCard, ModelCardData

    args, source, checkpoint = plans[0].args, plans[0].source, plans[0].checkpoint
    header = checkpoint.native
    original = (
        card_of_keys(header.metadata) if isinstance(header, Header) else read_card(checkpoint.side_files.get(CARD))
    )
    base_model = args.base_model or original.original(source.namesake.hub_id)
    data: Json = {key: texts[0] if len(texts) == 1 else texts for key in _KEPT if (texts := original.texts(key))}
    data |= {"language": original.texts("language") or None, "datasets": original.hub_ids("datasets") or None}
    tags = (tag for tag in original.texts("tags") if tag.lower() not in _FILE_TAGS)
    data["tags"] = [*tags, *(plan.args.format.name for plan in plans), "quantkit"]
    data |= {"base_model": base_model, "base_model_relation": "quantized"} if base_model else {}
    points = [
        Point(plan.args.target.label, each.bytes_out, each.check.kl)
        for plan, each in zip(plans, outputs, strict=True)
        if each.check and each.check.kl
    ]
    body = "\n\n".join(_sections(plans, outputs, base_model, bool(points)))
    contents = {CARD: ModelCard(f"---\n{ModelCardData(**data).to_yaml()}\n---\n\n{body}\n\n").content}
    contents |= {PLOT: plot_kl(points)} if points else {}
    try:
        for name, content in licence_files(checkpoint).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(folder / name, content)
        for path in (folder / name for name in reversed(CARD_FILES)):
            if path.exists() and not is_unedited(path):
                raise OutputError(f"{path} has appeared during the run. Move it away, and run the same command again.")
            if path.name in contents:
                write_whole(path, (content := contents[path.name].encode()) + _seal(content))
            else:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"The outputs are written, but the model card cannot be written in {folder}: {error.strerror}. The same "
            "command writes it."
        ) from None
    warnings = [original.warning] if original.warning else []
    if not base_model:
        warnings.append("The model card names no base model, since the source is local. --base-model gives its hub id.")
    if "license" not in data:
        warnings.append("The model card has no licence, since none could be read from the source. Add it.")
    return warnings


def licence_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    return {name: read_whole(file) for name, file in checkpoint.side_files.items() if is_licence(name)}


def _sections(
    plans: Sequence[Plan], outputs: Sequence[ConvertReport], base_model: str | None, has_plot: bool
) -> Iterator[str]:
    name = model_name(plans[0].args, plans[0].source)
    origin = f"[{base_model}](https://huggingface.co/{base_model})" if base_model else name
    yield f"# {name}, quantized\n\nThese are quantized copies of {origin}, made with quantkit {__version__}."
    header, *rows = release_table(sorted(outputs, key=lambda each: -each.bytes_out))
    lines = [header, ["---"] * 2 + ["---:"] * (len(header) - 2), *([f"`{first}`", *rest] for first, *rest in rows)]
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if check := outputs[0].check:
        text = (
            "quantkit's short built-in text, which is only a rough check"
            if check.smoke_check
            else f"`{Path(check.text).name}`"
        )
        yield (
            f"KL is the divergence from the source ({check.baseline_format}) in nats per token, and lower is better. "
            f"It was measured on {check.tokens:,} tokens of {text}. The source's perplexity is "
            f"{check.baseline_perplexity:,.4f}."
        )
    if has_plot:
        yield f"![KL divergence against size]({PLOT})"
    if commands := "\n".join(filter(None, (run_command(each, Path(each.path).parent) for each in outputs))):
        yield f"## How to run it\n\n```sh\n{commands}\n```"
    yield f"## How it was made\n\n```sh\n{shlex.join(_command(plans))}\n```"


def _command(plans: Sequence[Plan]) -> Iterator[str]:
    """Yield the words of a command that makes the same outputs. Files are named without their folders."""
    args, request, source = plans[0].args, plans[0].args.request, plans[0].source
    src = source.name if "/" in source.name else args.base_model or source.hub_id or model_name(args, source)
    if adapter := source.adapter:  # --base-model and --name are the merged model's
        src = source.name if "/" in source.name else source.hub_id or "base"
    yield from ("quantkit", "convert", src, "release")
    options = {
        f"{plan.args.format.name}.{key}": value
        for plan in plans
        for key, value in plan.args.request.options.model_dump(mode="json", exclude_unset=True).items()
    }
    corpus, check = args.corpus, args.check
    flags: dict[str, Sequence[object]] = {
        "--lora": [adapter and (adapter.name if "/" in adapter.name else model_name(args, source))],
        "--to": [plan.args.to for plan in plans],
        "--size": [plan.args.target.size and plan.args.target.size.text for plan in plans],
        "--recipe": [args.recipe and args.recipe.path.name],
        "-o": [f"{key}={value}" for key, value in options.items()],
        "--skip": request.skip,
        "--include": [pattern for plan in plans for pattern in plan.args.request.include],
        "--allow": args.allow,
        "--max-shard-size": [request.max_shard_bytes and f"{request.max_shard_bytes}B"],
        "--imatrix": [plan.args.request.imatrix and plan.args.request.imatrix.name for plan in plans],
        "--calibrate": corpus.public_name.split(" + ") if corpus else ["none"] * request.plain_rounding,
        "--calibration-windows": [corpus and corpus.windows != DEFAULT_WINDOWS and corpus.windows],
        "--calibration-context": [corpus and corpus.context],
        "--calibration-method": [corpus and corpus.method != GPTQ and corpus.method],
        "--name": [args.name],
        "--text": [check and not check.text.bundled and Path(check.text.name).name],
        "--context": [check and check.context],
        "--windows": [check and check.windows],
        "--max-increase": [check and check.max_increase != DEFAULT_MAX_INCREASE and str(check.max_increase)],
        "--max-kl": [check and check.max_kl is not None and str(check.max_kl)],
    }
    yield from (
        word for flag, values in flags.items() for each in dict.fromkeys(values) if each for word in (flag, str(each))
    )
    yield from ["--check"] * bool(check)
