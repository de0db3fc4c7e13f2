"""GPTQ's inner loop: quantize one block of columns, a column at a time, for all rows at once."""

from torch import Tensor


def quantize_block(
    targets: Tensor, weights: Tensor, scales: Tensor, updates: Tensor, levels: Tensor, indices: Tensor
) -> None:
    """Quantize each column k in turn, and propagate its error to the later columns of the block.

    `targets` are the weights after the updates from earlier blocks. `indices[k]` gets the index of the level nearest to
    targets[k] / scales[k], the lower one on a tie. `weights[k]` is overwritten with its error, weight − scale × level,
    and `updates[j, k]` (from the Hessian's Cholesky factor) times that error is added to each later target j.
    `targets`, `weights`, `scales` and `indices` are contiguous [columns, rows]. All but `indices` are float32.
    """
    edges = (levels[1:] + levels[:-1]) / 2
    if targets.is_cuda:
        from quantkit.kernels.gptq.triton_kernel import launch

        launch(targets, weights, scales, updates, levels, edges, indices)
    else:
        from quantkit.kernels.gptq import cpu_kernel

        cpu_kernel.launch(*(each.numpy() for each in (targets, weights, scales, updates, levels, edges, indices)))
