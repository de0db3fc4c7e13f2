"""The inner loop of error feedback: rounding a run of columns one after another, for all rows at once."""

from torch import Tensor

from quantkit.kernels.gptq import reference


def round_run(aims: Tensor, weights: Tensor, steps: Tensor, carry: Tensor, levels: Tensor, indices: Tensor) -> None:
    """All but the last two are float32, and all but `carry` and `levels` contiguous [columns of the run, rows].

    For each column k in turn, `indices[k]` gets the level nearest to aims[k] / steps[k], the lower of two that tie.
    `weights[k]` becomes its error, weight − step × level, and `carry[j, k]` times that is added to each later aim.
    """
    edges = (levels[1:] + levels[:-1]) / 2
    if aims.is_cuda:
        from quantkit.kernels.gptq.triton_kernel import launch

        launch(aims, weights, steps, carry, levels, edges, indices)
    else:
        reference.round_columns(aims, weights, steps, carry, levels, edges, indices)
