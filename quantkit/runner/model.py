"""A checkpoint that can be run, in two halves: tokens to final hidden states, and those to logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantkit.architectures.config import integer
from quantkit.architectures.precision import model_dtype_of
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.runner.attention import PaddedValues
from quantkit.runner.builder import bind, blamed_on, build_model, find_head
from quantkit.runner.linear import StoredLinear
from quantkit.runner.lockstep import Turn, in_lockstep, replaced_forward
from quantkit.runner.matching import match_weights
from quantkit.runner.store import WeightStore
from quantkit.runner.views import View


class _ReachedHead(BaseException):
    """Ends a forward pass before it makes logits for every token."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Runner:
    """Computes in float32 on a CPU. On a GPU it takes the model's own dtype, as an engine does."""

    def __init__(self, name: str, checkpoint: Checkpoint, store: WeightStore, weights_only: bool = False) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.store = store
        on_gpu = store.device.type == "cuda"
        self.dtype = torch_dtype(model_dtype_of(checkpoint) if on_gpu else "F32")
        self.arithmetic = StoredLinear(checkpoint, store, weights_only)
        self.model = build_model(checkpoint, self.dtype)
        self.failure = f"transformers cannot run {type(self.model).__name__}"
        with blamed_on(self.failure):
            self.views, self._unused = match_weights(self.model, checkpoint)
            bind(self.model, self.views, self.arithmetic)
            self.head_name, self.head = find_head(self.model)
            self.vocabulary_size: int = self.model.get_input_embeddings().weight.shape[0]  # type: ignore[index,assignment]
        self.steps = dict(_steps(self.model, self.head))
        """The layers, and the modules around them that hold tensors, such as the embedding."""
        self.layers = [module for name, module in self.steps.items() if name.rpartition(".")[2].isdecimal()]
        self._body: tuple[nn.Module, Any] | None = None
        for module in _bodies(self.model, self.head, self.layers):
            module.register_forward_hook(self._remember_body)

    @property
    def head_view(self) -> View:
        return self.views[f"{self.head_name}.weight"]

    @property
    def hidden_size(self) -> int:
        return self.head_view.shape[1]

    @property
    def max_positions(self) -> int | None:
        return integer(self.model.config.to_dict(), "max_position_embeddings", "n_positions", "max_seq_len")

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._unused:
            warnings.append(f"{type(self.model).__name__} does not use {some_of(self._unused)} of {self.name}.")
        if unserved := sorted(self.arithmetic.unserved):
            warnings.append(f"The inputs of {some_of(unserved)} were not quantized: the model decodes them whole.")
        if self.checkpoint.kv_scales:
            warnings.append("The KV cache was not quantized, although the checkpoint has scales for it.")
        return warnings

    def weights_in(self, name: str, module: nn.Module) -> list[Weight]:
        """The stored weights behind the parameters of a module, which has this name in the model."""
        views = (self.views.get(key) for key, _ in module.named_parameters(name))
        return [weight for view in views if view for weight in view.weights]

    @contextmanager
    def running(self) -> Iterator[None]:
        latent = self.store.device.type == "cpu" and hasattr(self.model.config.get_text_config(), "v_head_dim")
        with blamed_on(self.failure), torch.no_grad(), PaddedValues() if latent else nullcontext():
            yield

    def check_tokens(self, ids: Tensor) -> None:
        if (largest := int(ids.max())) >= self.vocabulary_size:
            raise CheckpointError(
                f"The tokenizer gives the id {largest}, but the embedding has only {self.vocabulary_size} rows. "
                "Check that tokenizer and weights come from one model."
            )

    def hidden_states(
        self, batches: Sequence[Tensor], streamed: bool, take_turn: Callable[[Turn], None] = lambda turn: turn.advance()
    ) -> list[Tensor]:
        """The head's inputs for each batch of token ids [windows, length].

        Streamed, every batch passes through a layer before that layer's weights make way for the next.
        """

        def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            raise _ReachedHead(args[0])

        def take_turn_and_clear(turn: Turn) -> None:
            take_turn(turn)
            self.store.clear()

        self.arithmetic.window_tokens = max(batch.shape[1] for batch in batches)
        works = [partial(self._run_to_head, batch.to(self.store.device)) for batch in batches]
        with self.running(), self.head.register_forward_pre_hook(stop):
            if streamed:
                self.store.clear()
                return in_lockstep(works, list(self.steps.values()), take_turn_and_clear)
            return [work() for work in works]

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [tokens, vocabulary] for some of the rows that `hidden_states` gave.

        Many models scale or cap their logits after the head. So that their own code does it, this runs the model
        with the layers left out and `hidden` put into the head.
        """
        assert self._body
        body, output = self._body
        self.arithmetic.window_tokens = 1  # for a quantized head: slices are not windows
        ids = torch.zeros((1, 1), dtype=torch.long, device=hidden.device)
        with (
            self.running(),
            replaced_forward(body, lambda *args, **kwargs: output),
            self.head.register_forward_pre_hook(lambda module, args: (hidden[None], *args[1:])),
        ):
            logits: Tensor = self.model(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits[0].float()

    def non_finite(self, ids: Tensor) -> CheckpointError:
        """The error for a window whose result is not finite."""
        narrow = ", or float16 overflows there and bf16 would not" if self.dtype == torch.float16 else ""
        return CheckpointError(
            f"The result of {self.name} is not finite: NaN or infinity arose first in "
            f"{self._find_non_finite(ids)}. Weights or scales there, or just before, are damaged{narrow}."
        )

    def _find_non_finite(self, ids: Tensor) -> str:
        """Run one window again, and name the first layer, and module in it, whose output is not finite."""
        broken: list[str] = []

        def watch(name: str) -> Callable[[nn.Module, Any, Any], None]:
            def hook(module: nn.Module, args: Any, output: Any) -> None:
                first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)
                if first is not None and not first.isfinite().all():
                    broken.append(name)

            return hook

        with ExitStack() as hooks:
            for step, module in self.steps.items():
                for name, inner in module.named_modules(prefix=step):
                    hooks.enter_context(inner.register_forward_hook(watch(name)))
            self.hidden_states([ids[None]], streamed=False)
        # Inside a sound layer, a mask may be infinite on purpose.
        if (step := next((name for name in broken if name in self.steps), "")) == "":
            return self.head_name
        inner = next(name for name in broken if f"{name}.".startswith(f"{step}."))
        return step if inner == step else f"{step} (at {inner.removeprefix(f'{step}.')})"

    def _run_to_head(self, ids: Tensor) -> Tensor:
        try:
            self.model(input_ids=ids, use_cache=False, return_dict=True)
        except _ReachedHead as reached:
            if reached.hidden.shape[:-1] == ids.shape and self._body:
                return reached.hidden
        raise CheckpointError(f"{type(self.model).__name__} makes its logits in a way that the runner cannot follow.")

    def _remember_body(self, module: nn.Module, args: Any, output: Any) -> None:
        self._body = module, output  # of nested bodies, the outermost returns last


def _steps(module: nn.Module, head: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of lists of layers, and modules outside them that hold a tensor, bar the head."""
    for leaf, child in module.named_children():
        if tower_of(leaf) or child is head:
            continue
        holds_more = any(isinstance(inner, nn.ModuleList) or inner is head for inner in child.modules())
        if not isinstance(module, nn.ModuleList) and holds_more:
            yield from _steps(child, head, f"{prefix}{leaf}.")
        elif [*child.parameters(), *child.buffers()]:
            yield prefix + leaf, child


def _bodies(model: nn.Module, head: nn.Module, layers: list[nn.Module]) -> Iterator[nn.Module]:
    """The modules that hold the first layer but not the head."""
    for module in model.modules():
        inside = set(module.modules()) - {module}
        if inside.issuperset(layers[:1]) and head not in inside:
            yield module
