"""The `Runner`, which runs a checkpoint in two halves: tokens to final hidden states, and hidden states to logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from quantkit.architectures.config import integer, model_dtype_of
from quantkit.architectures.reference.meta_model import wrap_errors
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.executor.devices import has_bf16_instructions
from quantkit.runner.builder import bind_weights, build_model, causal_class, find_head
from quantkit.runner.experts import group_experts
from quantkit.runner.fusing import fuse_norms, fused_rotary, rotary_modules
from quantkit.runner.linear import WeightOps
from quantkit.runner.lockstep import PendingCalls, first_tensor, replaced_forward, run_in_lockstep
from quantkit.runner.store import WeightStore
from quantkit.runner.views import View, match_weights


class _ReachedHead(BaseException):
    """Raised to end a forward pass at the output head, before logits are computed for every token."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Runner:
    """A model bound to its stored weights. It computes in float32 on a CPU, and in the model's dtype on a GPU.

    With `cpu_bf16`, it computes in bf16 on a CPU, if the processor has instructions for it.
    """

    needs_head = True
    needs_gradients = False

    def __init__(
        self, name: str, checkpoint: Checkpoint, store: WeightStore, weights_only: bool = False, cpu_bf16: bool = False
    ) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.store = store
        on_cpu = "BF16" if cpu_bf16 and has_bf16_instructions() else "F32"
        self.dtype = torch_dtype(model_dtype_of(checkpoint) if store.device.type == "cuda" else on_cpu)
        self.ops = WeightOps(checkpoint, store, weights_only)
        self.model = build_model(checkpoint, self.dtype, self._auto_class)
        self._error_prefix = f"transformers cannot run {type(self.model).__name__}"
        with wrap_errors(self._error_prefix):
            self.head_name, self.head = find_head(self.model)
            optional = () if self.needs_head else [key for key, _ in self.head.named_parameters(self.head_name)]
            self.views, self._unused = match_weights(self.model, checkpoint, optional)
            bind_weights(self.model, self.views, self.ops)
            self.grouped_experts = group_experts(self.model, self.ops)
            fuse_norms(self.model, self.ops)
            self._rotary_modules = rotary_modules(self.model, self.dtype, store.device)
            self.vocabulary_size: int = self.model.get_input_embeddings().weight.shape[0]  # type: ignore[index,assignment]
        self.sequential_targets = dict(_sequential_targets(self.model, self.head))
        """The modules that a layer-by-layer pass loads in turn: the layers, the embedding, the final norm and so on."""
        self.layers = [layer for name, layer in self.sequential_targets.items() if name.rpartition(".")[2].isdecimal()]
        self._backbone: tuple[nn.Module, Any] | None = None
        for module in _backbones(self.model, self.head, self.layers):
            module.register_forward_hook(self._save_backbone_output)

    @property
    def head_view(self) -> View:
        return self.views[f"{self.head_name}.weight"]

    @property
    def hidden_size(self) -> int:
        return self.head_view.shape[1]

    @property
    def max_positions(self) -> int | None:
        return integer(
            self.model.config.to_dict(), "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"
        )

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._unused:
            warnings.append(f"{type(self.model).__name__} does not use {some_of(self._unused)} of {self.name}.")
        if names := sorted(self.ops.unquantized_inputs):
            warnings.append(f"The inputs of {some_of(names)} were not quantized: the model needs decoded weights.")
        if self.checkpoint.kv_scales:
            warnings.append("The KV cache was not quantized, although the checkpoint has scales for it.")
        return warnings

    def weights_in(self, name: str, module: nn.Module) -> list[Weight]:
        """Return the stored weights behind the parameters of `module`, whose name in the model is `name`."""
        views = (self.views.get(key) for key, _ in module.named_parameters(name))
        return [weight for view in views if view for weight in view.weights]

    def weights_by_target(self) -> list[list[Weight]]:
        return [self.weights_in(name, module) for name, module in self.sequential_targets.items()]

    @contextmanager
    def running(self, fused: bool = False) -> Iterator[None]:
        """Prepare to call the model. With `fused`, experts are grouped, and a GPU runs fused norms and RoPE."""
        cpu_mla = self.store.device.type == "cpu" and "v_head_dim" in vars(self.model.config.get_text_config())
        # A backward pass runs layers again outside this context, and they must run alike.
        padding = PaddedValues() if cpu_mla and not self.needs_gradients else nullcontext()
        with wrap_errors(self._error_prefix), torch.set_grad_enabled(self.needs_gradients), padding:
            before, self.ops.fusing = self.ops.fusing, fused and not self.ops.matmul_hook
            try:
                with fused_rotary(self._rotary_modules if self.ops.fusing else {}):
                    yield
            finally:
                self.ops.fusing = before

    def check_tokens(self, ids: Tensor) -> None:
        if (largest := int(ids.max())) >= self.vocabulary_size:
            raise CheckpointError(
                f"The tokenizer gives the id {largest}, but the embedding has only {self.vocabulary_size} rows. "
                "Check that tokenizer and weights come from one model."
            )

    def hidden_states(
        self,
        batches: Sequence[Tensor],
        streamed: bool,
        on_module: Callable[[PendingCalls], None] | None = None,
    ) -> list[Tensor]:
        """Return the output head's inputs for each batch of token ids [windows, length].

        If `streamed`, all batches go through one layer, driven by `on_module`, before the next layer is loaded.
        A caller that gives `on_module` gets the model's own code, in which each expert's matmuls can be observed.
        """

        def stop_at_head(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            raise _ReachedHead(args[0])

        def on_module_then_free(pending: PendingCalls) -> None:
            if on_module:
                on_module(pending)
            else:
                pending.advance()
            self.store.clear()

        self.ops.window_tokens = max(batch.shape[1] for batch in batches)
        forwards = [partial(self._run_to_head, batch.to(self.store.device)) for batch in batches]
        with self.running(fused=not on_module), self.head.register_forward_pre_hook(stop_at_head):
            if streamed:
                self.store.clear()
                return run_in_lockstep(forwards, list(self.sequential_targets.values()), on_module_then_free)
            return [forward() for forward in forwards]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits [tokens, vocabulary] for some rows of the result of `hidden_states`.

        Many models scale or soft-cap their logits after the head. So that the model's own code does this, the model
        is run with its backbone skipped and with `hidden` as the head's input.
        """
        assert self._backbone
        backbone, output = self._backbone
        self.ops.window_tokens = 1  # a quantized head gets one scale per token, so the slicing cannot matter
        ids = torch.zeros((1, 1), dtype=torch.long, device=hidden.device)
        with (
            self.running(),
            replaced_forward(backbone, lambda *args, **kwargs: output),
            self.head.register_forward_pre_hook(lambda module, args: (hidden[None], *args[1:])),
        ):
            logits: Tensor = self.model(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits[0].float()

    def non_finite_error(self, ids: Tensor) -> CheckpointError:
        """Return the error for a window whose result is not finite, naming the module where that starts."""
        overflow = ", or float16 overflows there and bf16 would not" if self.dtype == torch.float16 else ""
        return CheckpointError(
            f"The result of {self.name} is not finite: NaN or infinity arose first in "
            f"{self._find_non_finite(ids)}. Weights or scales there, or just before, are corrupt{overflow}."
        )

    def _find_non_finite(self, ids: Tensor) -> str:
        """Run one window again, and name the first layer, and the module in it, whose output is not finite."""
        broken: list[str] = []

        def check_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
            first = first_tensor(output)
            if first is not None and not first.isfinite().all():
                broken.append(name)

        with ExitStack() as hooks:
            for target, module in self.sequential_targets.items():
                for name, inner in module.named_modules(prefix=target):
                    hooks.enter_context(inner.register_forward_hook(partial(check_output, name)))
            self.hidden_states([ids[None]], streamed=False)
        # Find the layer first: inside a healthy layer, a mask may be infinite on purpose.
        if (target := next((name for name in broken if name in self.sequential_targets), "")) == "":
            return self.head_name
        inner = next(name for name in broken if f"{name}.".startswith(f"{target}."))
        return target if inner == target else f"{target} (at {inner.removeprefix(f'{target}.')})"

    def _auto_class(self, config: PreTrainedConfig) -> Any:
        return causal_class(config)

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids}

    def _run_to_head(self, ids: Tensor) -> Tensor:
        try:
            self.model(**self._inputs(ids), use_cache=False, return_dict=True)
        except _ReachedHead as reached:
            if reached.hidden.shape[:-1] == ids.shape and self._backbone:
                return reached.hidden
        raise CheckpointError(f"{type(self.model).__name__} computes its logits in an unsupported way.")

    def _save_backbone_output(self, module: nn.Module, args: Any, output: Any) -> None:
        self._backbone = module, output  # if backbones are nested, the outermost returns last


def _sequential_targets(module: nn.Module, head: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each layer of a `ModuleList`, and each module outside those that holds a tensor, except the head."""
    for leaf, child in module.named_children():
        if tower_of(leaf) or child is head:
            continue
        is_container = any(isinstance(inner, nn.ModuleList) or inner is head for inner in child.modules())
        if not isinstance(module, nn.ModuleList) and is_container:
            yield from _sequential_targets(child, head, f"{prefix}{leaf}.")
        elif [*child.parameters(), *child.buffers()]:
            yield prefix + leaf, child


def _backbones(model: nn.Module, head: nn.Module, layers: list[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules that contain the first layer but not the output head."""
    for module in model.modules():
        inside = set(module.modules()) - {module}
        if inside.issuperset(layers[:1]) and head not in inside:
            yield module


class PaddedValues(TorchFunctionMode):
    """Pads MLA's values to the keys' width. Otherwise torch cannot fuse attention on a CPU, and holds every score."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention or len(args) < 3:
            return function(*args, **kwargs or {})
        queries, keys, values, *others = args
        width = values.shape[-1]
        padded = functional.pad(values, (0, max(keys.shape[-1] - width, 0)))
        return function(queries, keys, padded, *others, **kwargs or {})[..., :width]
