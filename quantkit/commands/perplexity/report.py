"""The report of `perplexity`, which `convert --check` includes too."""

from quantkit.commands.html_page import Facts, device_label
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.reports import FrozenModel


class PerplexityReport(FrozenModel):
    name: str
    """The model that was scored."""
    bytes: int
    """The size of its weights."""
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
    kl_p99: float | None = None
    """The 99th percentile of the tokens' KL divergences."""
    top1_agreement: float | None = None
    """The share of positions where both models rank the same token first."""
    max_increase_percent: float | None = None
    max_kl: float | None = None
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


class ComparisonReport(FrozenModel):
    """The report of `perplexity` for a list of models."""

    ok: bool
    """Whether every model is within the limits, if any were given."""
    models: list[PerplexityReport]
    warnings: list[str]


def with_gates(report: PerplexityReport, args: PerplexityArgs) -> PerplexityReport:
    report = report.model_copy(update={"max_increase_percent": args.max_increase, "max_kl": args.max_kl})
    return report.model_copy(update={"passed": not describe_failed_gates(report) if args.has_gate else None})


def _exceeds(figure: float | None, limit: float | None) -> bool:
    return figure is not None and limit is not None and not figure <= limit


def _verdict(figure: float | None, limit: float | None, unit: str = "") -> str:
    return "" if limit is None else f", {'FAILS' if _exceeds(figure, limit) else 'within'} the limit of {limit:g}{unit}"


def quality_facts(report: PerplexityReport) -> Facts:
    facts = [("perplexity", f"{report.perplexity:,.4f} ± {report.stderr:,.4f} ({report.format})")]
    if report.baseline_perplexity is not None:
        limit = _verdict(report.increase_percent, report.max_increase_percent, "%")
        facts += [
            ("baseline", f"{report.baseline_perplexity:,.4f} ({report.baseline_format})"),
            ("increase", f"{report.increase_percent:+,.2f}% ± {report.increase_stderr_percent:,.2f}%{limit}"),
            ("KL divergence", f"{report.kl:.5f} ± {report.kl_stderr:.5f}{_verdict(report.kl, report.max_kl)}"),
            ("99% of KL below", f"{report.kl_p99:.5f}"),
            ("same top token", f"{report.top1_agreement:.2%}"),
        ]
    unquantized = "not quantized (weights only)" if report.weights_only else "not quantized"
    device = device_label(report.device, report.device_name)
    memory = "streamed" if report.streamed else "resident"
    facts += [
        *text_facts(report),
        ("activations", f"{report.activations}, as served" if report.activations else unquantized),
        ("ran on", f"{device}, {report.dtype}, {memory}, {report.seconds:.1f} s"),
    ]
    if report.products:
        facts.append(("matmuls", ", ".join(f"{kernel} ({count:,})" for kernel, count in report.products.items())))
    return facts


def text_facts(report: PerplexityReport) -> Facts:
    windows = f"{report.windows:,} window{'s' * (report.windows > 1)} of {report.context:,}"
    return [
        ("text", "a smoke check on a short bundled text; see --text" if report.smoke_check else report.text),
        ("scored", f"{report.tokens:,} tokens in {windows}, {report.protocol} protocol"),
    ]


def quality_cells(report: PerplexityReport | None) -> dict[str, str]:
    """Return a model's cells in a table that compares several, by heading."""
    if report is None:
        return {}
    cells = {"perplexity": f"{report.perplexity:,.4f}"}
    if report.kl is not None:
        cells |= {
            "increase": f"{report.increase_percent:+,.2f}%",
            "KL": f"{report.kl:.5f} ± {report.kl_stderr:.5f}",
            "KL, 99th percentile": f"{report.kl_p99:.5f}",
            "same top token": f"{report.top1_agreement:.2%}",
        }
    return cells


def describe_failed_gates(report: PerplexityReport) -> str:
    """Return a sentence for each limit that the model exceeds."""
    failures = []
    if _exceeds(report.increase_percent, report.max_increase_percent):
        failures.append(
            f"Perplexity rose from {report.baseline_perplexity:.5g} to {report.perplexity:.5g} in {report.name}, by "
            f"{report.increase_percent:,.2f}%, and --max-increase allows {report.max_increase_percent:g}%."
        )
    if _exceeds(report.kl, report.max_kl):
        failures.append(
            f"The KL divergence of {report.name} is {report.kl:.5g}, and --max-kl allows {report.max_kl:g}."
        )
    return " ".join(failures)
