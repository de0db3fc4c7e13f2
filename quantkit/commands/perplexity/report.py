"""The report of `perplexity`, which `convert --check` includes too."""

from quantkit.commands.html_page import Facts, device_label
from quantkit.core.reports import FrozenModel


class PerplexityReport(FrozenModel):
    perplexity: float
    stderr: float
    tokens: int
    """The number of tokens that were scored."""
    baseline_perplexity: float | None = None
    increase_percent: float | None = None
    increase_stderr_percent: float | None = None
    kl: float | None = None
    """The KL divergence of this model from the baseline, in nats per token."""
    kl_stderr: float | None = None
    top1_agreement: float | None = None
    """The share of positions where both models rank the same token first."""
    max_increase_percent: float | None = None
    passed: bool | None = None
    format: str
    baseline_format: str | None = None
    text: str
    smoke_check: bool
    """Whether the short bundled text was used."""
    protocol: str
    context: int
    windows: int
    weights_only: bool
    activations: str | None
    """How the activations were quantized, or None if they were not."""
    device: str
    device_name: str
    dtype: str
    products: dict[str, int]
    """The number of quantized weights that each matmul kernel ran. "decoded" counts those dequantized first."""
    streamed: bool
    seconds: float
    """The time taken to read the weights and score the text."""
    warnings: list[str]


def quality_facts(report: PerplexityReport) -> Facts:
    facts = [("perplexity", f"{report.perplexity:,.4f} ± {report.stderr:,.4f} ({report.format})")]
    if report.baseline_perplexity is not None:
        verdict = {None: "", True: ", within", False: ", FAILS"}[report.passed]
        limit = f"{verdict} the limit of {report.max_increase_percent:g}%" if verdict else ""
        facts += [
            ("baseline", f"{report.baseline_perplexity:,.4f} ({report.baseline_format})"),
            ("increase", f"{report.increase_percent:+,.2f}% ± {report.increase_stderr_percent:,.2f}%{limit}"),
            ("KL divergence", f"{report.kl:.5f} ± {report.kl_stderr:.5f}"),
            ("same top token", f"{report.top1_agreement:.2%}"),
        ]
    unquantized = "not quantized (weights only)" if report.weights_only else "not quantized"
    windows = f"{report.windows:,} window{'s' * (report.windows > 1)} of {report.context:,}"
    device = device_label(report.device, report.device_name)
    memory = "streamed" if report.streamed else "resident"
    facts += [
        ("text", "a smoke check on a short bundled text; see --text" if report.smoke_check else report.text),
        ("scored", f"{report.tokens:,} tokens in {windows}, {report.protocol} protocol"),
        ("activations", f"{report.activations}, as served" if report.activations else unquantized),
        ("ran on", f"{device}, {report.dtype}, {memory}, {report.seconds:.1f} s"),
    ]
    if report.products:
        facts.append(("matmuls", ", ".join(f"{kernel} ({count:,})" for kernel, count in report.products.items())))
    return facts


def describe_failed_gate(report: PerplexityReport) -> str:
    return (
        f"Perplexity rose from {report.baseline_perplexity:.5g} to {report.perplexity:.5g}, by "
        f"{report.increase_percent:,.2f}%, and --max-increase allows {report.max_increase_percent:g}%"
    )
