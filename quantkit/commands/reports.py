"""What the commands return. `--json` prints these models as they are."""

from typing import Any, Literal

from quantkit.io.json_files import Model


class Omitted(Model):
    name: str
    reason: str


class FileReport(Model):
    name: str
    bytes: int


class Change(Model):
    """The weights that go from one encoding to another."""

    source: str
    target: str
    tensors: int
    parameters: int
    bytes: int
    """In the output."""
    copied: bool
    """The numbers are carried over exactly, without encoding."""


class PerplexityReport(Model):
    perplexity: float
    stderr: float
    tokens: int
    """Those that were scored."""
    baseline_perplexity: float | None = None
    increase_percent: float | None = None
    increase_stderr_percent: float | None = None
    kl: float | None = None
    """Of this model from the baseline, in nats per token."""
    kl_stderr: float | None = None
    top1_agreement: float | None = None
    """The share of positions where both rank the same token first."""
    max_increase_percent: float | None = None
    passed: bool | None = None
    format: str
    baseline_format: str | None = None
    text: str
    smoke_check: bool
    """The text was the short bundled one."""
    protocol: str
    context: int
    windows: int
    weights_only: bool
    activations: str | None
    """How the inputs of quantized weights were quantized, if they were."""
    device: str
    device_name: str
    dtype: str
    products: dict[str, int]
    """Quantized weights by the kernel that multiplied them, or "decoded"."""
    streamed: bool
    seconds: float
    """Reading the weights and scoring."""
    warnings: list[str]


class CalibrationReport(Model):
    text: str
    windows: int
    context: int
    tokens: int
    calibrated: int
    """Weights that were rounded with error feedback."""
    smoothed: int
    """Weights that took over some of their inputs' outliers."""
    static_scales: int
    plain: list[Omitted]
    """Quantized weights that were rounded without feedback."""


class ImatrixReport(Model):
    file: str
    entries: int
    windows: int
    context: int
    tokens: int
    device: str
    seconds: float
    warnings: list[str]


class ClusterReport(Model):
    """What did the work under `--ray`."""

    nodes: int
    workers: int
    """Each has a GPU, or some cores."""
    parcels: int
    """Output files, or pieces of one, that were handed out."""


class ConvertReport(Model):
    format: str
    source_format: str
    options: dict[str, Any]
    dry_run: bool
    device: str
    """Where the arithmetic ran. In a dry run, the device as it was asked for."""
    device_name: str | None
    kernels: str | None
    """Such as "triton", "torch" or "numba"."""
    bytes_in: int
    bytes_out: int
    """The exact size of all output files."""
    seconds: float
    resumed_bytes: int
    """Of `bytes_out`, the weights that an earlier run had finished. 0 in a dry run."""
    parameters: int
    quantized_share: float
    """Of the parameters, in the output."""
    relative_error: float | None
    """‖written − source‖ / ‖source‖ over the weights that were encoded; None in a dry run."""
    tensor_errors: dict[str, float]
    changes: list[Change]
    files: list[FileReport]
    kept: list[Omitted]
    """Matrices left unquantized in a quantized output."""
    dropped: list[Omitted]
    """Source tensors and files that the output lacks."""
    cluster: ClusterReport | None = None
    calibration: CalibrationReport | None = None
    check: PerplexityReport | None = None
    """The output against the source, if that was asked for."""
    notes: list[str]
    warnings: list[str]


class RoleReport(Model):
    """The tensors of one role and encoding."""

    role: str
    encoding: str
    tensors: int
    parameters: int
    bytes: int


class TensorReport(Model):
    name: str
    role: str
    encoding: str
    shape: tuple[int, ...]
    bytes: int


class InspectReport(Model):
    format: str
    architecture: str | None
    """The first of config.json's `architectures`, or else its `model_type`."""
    model_type: str | None
    parameters: int
    """Scales are not counted."""
    bytes: int
    """Of weights and their scales."""
    bits_per_weight: float
    bf16_bytes: int
    """The same weights once folded to bf16."""
    tied_embeddings: bool
    stop_token_ids: list[int]
    kv_cache_scales: int
    roles: list[RoleReport]
    unquantized: list[str]
    """In a quantized checkpoint, the matrices that are not."""
    tensors: list[TensorReport] | None
    dropped: list[Omitted]
    """Stored tensors and files that are no part of the model."""
    warnings: list[str]


class OptionReport(Model):
    name: str
    description: str


class FormatReport(Model):
    name: str
    summary: str
    variants: list[str]
    """As `--to` spells them. The first is what the bare name means."""
    options: list[OptionReport]
    writable: bool
    package: str


class GenerateReport(Model):
    text: str
    token_ids: list[int]
    """The new tokens, without the one that stopped them."""
    stop_reason: Literal["stop", "length"]
    stop_token_id: int | None
    stop_token_ids: list[int]
    prompt_tokens: int
    chat_template: bool
    """Whether the prompt went through one."""
    format: str
    device: str
    activations: str | None
    products: dict[str, int]
    seconds: float
    warnings: list[str]


class TensorDifference(Model):
    name: str
    relative_error: float
    parameters: int
    encoding_a: str
    encoding_b: str


class DiffSide(Model):
    name: str
    format: str
    bytes: int
    """Of weights and their scales."""
    parameters: int
    only_here: list[str]


class DiffReport(Model):
    relative_error: float
    """‖B − A‖ / ‖A‖ over all the tensors compared."""
    changed_relative_error: float
    """The same over those that differ, as `convert` reports it."""
    tensors: list[TensorDifference]
    """Worst first."""
    a: DiffSide
    b: DiffSide
    different_shapes: list[str]
    device: str
    seconds: float
    warnings: list[str]


class FindingReport(Model):
    severity: Literal["error", "warning"]
    code: str
    subject: str
    others: list[str]
    """The same fault in other layers or experts."""
    message: str
    remedy: str
    engines: list[str]
    """Those that it concerns. Empty if it is a fault wherever the checkpoint is loaded."""
    repairable: bool


class ValidateReport(Model):
    ok: bool
    """No finding is an error."""
    format: str | None
    """None if the checkpoint cannot be opened."""
    engines: list[str]
    """Whose rules were applied."""
    tp: int | None
    deep: bool
    findings: list[FindingReport]
    notes: list[str]
