"""GPTQ on single matrices."""

import pytest
import torch

from quantkit.architectures.gguf.transforms import Interleave, SplitKeysAndValues, Transposed
from quantkit.calibration import gptq
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band, Statistics
from quantkit.encodings.ggml import ENCODABLE, Ggml
from quantkit.encodings.ggml_writable import ggml_encoding
from quantkit.encodings.multiplied import Multiplied
from quantkit.encodings.rearranged import Rearranged
from quantkit.encodings.scaled import FP8, INT8, Scaled
from quantkit.kernels.gptq import cpu_kernel, reference
from quantkit.kernels.iq import IQ_TYPES
from quantkit.kernels.operand import CHANNEL, TENSOR, Block
from tests.support.sign_plugin import Signs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENCODINGS = [
    *map(Ggml, ENCODABLE),
    Scaled(INT8, CHANNEL, "BF16"),
    Scaled(FP8, CHANNEL, "F16"),
    Scaled(FP8, TENSOR),
    Scaled(FP8, Block(128, 128), "F32", True),
    Rearranged(Interleave(0, 2, 16), (Ggml("Q4_1"),)),
    Rearranged(Interleave(1, 2, 4, 32), (Ggml("Q4_K"),)),
    *map(ggml_encoding, (*IQ_TYPES, "MXFP4")),
    Multiplied(Rearranged(Interleave(0, 2, 16), (ggml_encoding("NVFP4"),))),
    Rearranged(Interleave(0, 2, 16), (ggml_encoding("IQ3_S"),)),
    Rearranged(Interleave(1, 2, 4, 32), (ggml_encoding("IQ3_XXS"),)),
    Rearranged(SplitKeysAndValues(32, 32), (Ggml("Q4_0"), Ggml("Q4_0"))),
    Rearranged(SplitKeysAndValues(32, 32), (Ggml("Q5_0"), Ggml("Q4_K"))),  # no lattice, like the next
    Rearranged(Interleave(1, 2, 16, 8), (ggml_encoding("IQ3_S"),)),  # its strips are torn apart
    Signs(),
]


def case(rows=64, columns=256, tokens=8192):
    """Return weights, and inputs whose channels are correlated and differ in magnitude."""
    torch.manual_seed(0)
    mixing = torch.randn(24, columns) * torch.rand(columns).add(0.3)
    inputs = torch.randn(tokens, 24) @ mixing + torch.randn(tokens, columns)
    return (torch.randn(rows, columns) * 0.02).to(DEVICE), inputs.to(DEVICE)


def empty(encoding, shape):
    parts = encoding.parts(tuple(shape)).items()
    return Band(
        encoding, tuple(shape), {k: torch.empty(p.shape, dtype=torch_dtype(p.dtype), device=DEVICE) for k, p in parts}
    )


def calibrated(encoding, weights, inputs, transposed=False, **arguments):
    out = empty(encoding, weights.shape)
    plan = gptq.plan_gptq(inputs.T @ inputs, len(inputs), width=encoding.strip_width, **arguments)
    gptq.encode_with_gptq(
        weights, out, Statistics(float(weights.abs().max()) if encoding.needs_amax else None), plan, transposed
    )
    return out.decode()


def plain(encoding, weights):
    encoding.encode(weights, out := empty(encoding, weights.shape), Statistics(float(weights.abs().max())))
    return out.decode()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda each: each.label)
def test_every_encoding_gains_on_inputs_that_it_has_not_seen(encoding):
    weights, inputs = case()
    seen, unseen = inputs.split(4096)
    errors = [
        (unseen @ (each - weights).T).square().sum()
        for each in (calibrated(encoding, weights, seen), plain(encoding, weights))
    ]
    assert errors[0] < (0.8 if encoding in ENCODINGS[-3:] or encoding.label.startswith("iq1") else 0.5) * errors[1]


@pytest.mark.parametrize("encoding", [Ggml("Q4_0"), ggml_encoding("IQ2_XS")], ids=str)
def test_a_matrix_whose_rows_are_the_inputs(encoding):
    weights, inputs = case()
    expected = calibrated(encoding, weights, inputs).T
    found = calibrated(Rearranged(Transposed(), (encoding,)), weights.T.contiguous(), inputs, transposed=True)
    assert (found != expected).float().mean() < 0.02


def test_it_rounds_as_gptq_with_the_inverse_hessian_does():
    weights, inputs = case(8, 200)
    encoding, hessian = Scaled(INT8, CHANNEL), (inputs.T @ inputs).double()
    found = calibrated(encoding, weights, inputs)

    diagonal = hessian.diagonal() + 0.5 * hessian.diagonal().median()
    order = hessian.diagonal().argsort(descending=True)
    hessian.diagonal().copy_(diagonal * (1 + gptq._MIN_DAMPING + gptq._DAMPING_PER_COLUMN * 200 / len(inputs)))
    inverse, left = hessian[order][:, order].inverse(), weights.double()[:, order]
    steps = weights.abs().amax(1).double() / 127
    for k in range(200):
        rounded = (left[:, k] / steps).round().clamp(-127, 127) * steps
        left -= torch.outer((left[:, k] - rounded) / inverse[k, k], inverse[k])
        inverse -= torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert ((found[:, order] - left).abs() < 1e-3 * steps[:, None]).all(1).sum() >= 7  # a near tie may change one row


def test_a_plan_by_strips_corrects_each_strip_as_the_hessian_demands():
    """Given the earlier errors e, the best error for a strip and all after it is −H₂₂⁻¹ H₂₁ e."""
    _, inputs = case(columns=128)
    hessian = inputs.T @ inputs
    plan = gptq.plan_gptq(hessian.clone(), len(inputs), width=32)
    diagonal = hessian.diagonal() + 0.5 * hessian.diagonal().median()
    hessian.diagonal().copy_(diagonal * (1 + gptq._MIN_DAMPING + gptq._DAMPING_PER_COLUMN * 128 / len(inputs)))
    assert (plan.order.view(4, 32).diff() == 1).all()
    hessian = hessian[plan.order][:, plan.order].double()
    inverse = hessian[64:, 64:].inverse()
    expected = (inverse @ hessian[64:, :64])[:32]
    torch.testing.assert_close(plan.propagation[64:96, :64].double(), expected, rtol=0, atol=1e-4)
    ratios = plan.costs[64:96] / inverse[:32, :32].inverse().diagonal()
    assert ratios.std() < 1e-4 * ratios.mean()


def output_error(inputs, found, weights):
    return float((inputs @ (found - weights).T).square().sum())


def test_errors_may_be_propagated_in_bf16():
    weights, inputs = case()
    exact, coarse = (calibrated(Ggml("Q4_0"), weights, inputs, dtype=each) for each in (torch.float32, torch.bfloat16))
    assert output_error(inputs, coarse, weights) == pytest.approx(output_error(inputs, exact, weights), rel=0.03)


def test_one_massive_activation_does_not_hide_the_other_channels():
    weights, inputs = case()
    inputs[:, 0] = 0
    massive = inputs.clone()
    massive[0, 0] = 1e5
    errors = [output_error(inputs, calibrated(Ggml("Q4_0"), weights, each), weights) for each in (massive, inputs)]
    assert errors[0] < 1.5 * errors[1]  # its own sub-block gives way to it


@pytest.mark.parametrize("transposed", [False, True])
def test_qep_undoes_most_of_a_linear_drift_of_the_inputs(transposed):
    weights, inputs = case()
    drifted = inputs + inputs @ torch.randn(256, 256).to(DEVICE) * 0.01
    encoding = Rearranged(Transposed(), (Ggml("Q8_0"),)) if transposed else Ggml("Q8_0")
    stored = weights.T.contiguous() if transposed else weights
    found = calibrated(encoding, stored, drifted, transposed, drift=(inputs - drifted).T @ drifted)
    before, after = (
        (drifted @ each.T - inputs @ weights.T).norm() for each in (weights, found.T if transposed else found)
    )
    assert 0.25 * before < after < 0.45 * before


@pytest.mark.parametrize(
    "encoding", [*map(ggml_encoding, ("Q4_K", "IQ4_XS", "IQ3_XXS")), Scaled(FP8, Block(32, 32))], ids=str
)
def test_rows_of_zeros_and_inputs_that_never_fire(encoding):
    weights, inputs = case()
    weights[:32], inputs[:, 100:140] = 0, 0
    for seen in (inputs, inputs * 0, inputs * 1e12):
        found = calibrated(encoding, weights, seen)
        assert not found[:32].any()
        assert (found - weights).norm() < 0.25 * weights.norm()


@pytest.mark.slow
@pytest.mark.parametrize("levels", [range(-8, 8), range(-127, 128), (-6, -4, -1, 0, 0.5, 2), (-1, 1)])
@pytest.mark.parametrize(("columns", "rows"), [(64, 32), (13, 70), (16, 128)])
@pytest.mark.parametrize("backend", ["triton", "numba"])
def test_the_kernels_equal_their_reference(backend, levels, columns, rows):
    """The numbers have so few bits that sums are exact in any order. They include ties, clipping and zero steps."""
    from quantkit.kernels.gptq.triton_kernel import launch

    def on_cpu(*tensors):
        cpu_kernel.launch(*(each.numpy() for each in tensors))

    torch.manual_seed(0)
    levels = torch.tensor(levels, dtype=torch.float32)
    weights = torch.randint(-40, 40, (columns, rows)) / 4
    steps = torch.tensor([0, 0.5, 1, -2])[torch.randint(4, (columns, rows))]
    propagation = (torch.randint(-2, 3, (99, 99)) / 8).tril(-1)
    results = []
    for run, device in (
        (reference.quantize_block, "cpu"),
        (launch, DEVICE) if backend == "triton" else (on_cpu, "cpu"),
    ):
        given = [each.to(device, copy=True) for each in (weights + 1, weights, steps, propagation, levels)]
        given[3], indices = given[3][:columns, :columns], torch.empty(columns, rows, dtype=torch.uint8, device=device)
        run(*given, (given[4][1:] + given[4][:-1]) / 2, indices)
        results.append((given[1].tolist(), indices.tolist()))
    assert results[0] == results[1]
