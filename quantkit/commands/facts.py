"""The main figures of a report in words, as (label, value) pairs for the terminal and for HTML pages."""

from quantkit.commands.reports import ConvertReport, DiffReport, PerplexityReport
from quantkit.core.sizes import format_count, format_size

Facts = list[tuple[str, str]]


def _place(device: str, name: str | None) -> str:
    return device if device == "cpu" else f"{device} ({name})"


def conversion_facts(report: ConvertReport) -> Facts:
    exact = f" ({report.bytes_out:,} bytes in {len(report.files)} file{'s' * (len(report.files) > 1)})"
    facts = [
        ("size", f"{format_size(report.bytes_in)} -> {format_size(report.bytes_out)}{exact}"),
        ("quantized", f"{report.quantized_share:.1%} of {format_count(report.parameters)} parameters"),
    ]
    if report.resumed_bytes:
        share = f"{report.resumed_bytes / report.bytes_out:.0%} of the output"
        facts.append(("resumed", f"{format_size(report.resumed_bytes)} from an earlier run, {share}"))
    if report.relative_error is not None:
        rate = "for the rest" if report.resumed_bytes else f"{format_size(report.bytes_in / report.seconds)}/s"
        rate = "with the check" if report.check else rate
        facts += [
            ("time", f"{report.seconds:.1f} s, {rate}"),
            ("device", f"{_place(report.device, report.device_name)}, {report.kernels} kernels"),
            ("error", f"{report.relative_error:.3%} of the encoded weights" if report.relative_error else "none"),
        ]
    if cluster := report.cluster:
        nodes, workers = cluster.nodes, cluster.workers
        facts.append(("cluster", f"{workers} worker{'s' * (workers != 1)} on {nodes} node{'s' * (nodes != 1)}"))
    if done := report.calibration:
        counts = {"weights": done.calibrated, "smoothed": done.smoothed, "static scales": done.static_scales}
        what = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        facts.append(("calibrated", f"{what}, on {done.windows:,} windows of {done.context:,}"))
    if report.relative_error:
        worst = max(report.tensor_errors, key=report.tensor_errors.__getitem__)
        facts.append(("worst", f"{report.tensor_errors[worst]:.3%} in {worst}"))
    return facts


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
    memory = "streamed" if report.streamed else "resident"
    facts += [
        ("text", "a smoke check on a short bundled text; see --text" if report.smoke_check else report.text),
        ("scored", f"{report.tokens:,} tokens in {windows}, {report.protocol} protocol"),
        ("activations", f"{report.activations}, as served" if report.activations else unquantized),
        ("ran on", f"{_place(report.device, report.device_name)}, {report.dtype}, {memory}, {report.seconds:.1f} s"),
    ]
    if report.products:
        facts.append(("products", ", ".join(f"{kernel} ({count:,})" for kernel, count in report.products.items())))
    return facts


def diff_facts(report: DiffReport) -> Facts:
    changed = sum(tensor.relative_error > 0 for tensor in report.tensors)
    facts = [
        (label, f"{side.name} ({side.format}, {format_size(side.bytes)})")
        for label, side in (("A", report.a), ("B", report.b))
    ]
    facts.append(("tensors", f"{len(report.tensors):,} compared, {changed:,} differ"))
    errors = f"{report.relative_error:.3%} overall, {report.changed_relative_error:.3%} in those that differ"
    return [*facts, ("error", errors if changed else "none")]
