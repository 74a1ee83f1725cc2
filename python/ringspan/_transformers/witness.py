"""Watches every module of a miniature, unsplit and then on a shard, and names the first that goes wrong."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ringspan._planning.layer import source_of
from ringspan._transformers.anatomy import body_of
from ringspan._transformers.shard import Shard


def differ(got: Tensor, want: Tensor, tolerance: float) -> bool:
    return got.shape != want.shape or not (got - want).abs().max() <= tolerance * want.abs().max()


def _first_states(values: Any) -> Tensor | None:
    """Experts get and give other tensors, without a batch dimension."""
    first = next((x for x in tree_leaves(values) if isinstance(x, Tensor)), None)
    return (
        first
        if first is not None and first.dim() > 2 and len(first) == 1 and first.is_floating_point()
        else None
    )


class _Places(TorchFunctionMode):
    """Notices numbers that are computed from `arange(tokens)`. Their effect may start far beyond a trial's
    length, as that of Llama 4's scale does."""

    def __init__(self, tokens: int, notice: Callable[[], None]) -> None:
        super().__init__()
        self.tokens, self.notice, self.places = tokens, notice, dict[int, Tensor]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_derived = args and id(args[0]) in self.places
        if (
            isinstance(result, Tensor)
            and result.numel() == self.tokens
            and (function is torch.arange or is_derived)
        ):
            if result.is_floating_point():
                self.notice()
            elif result.dtype != torch.bool:
                self.places[id(result)] = result
        return result


class Witness:
    def __init__(self, model: nn.Module, tolerance: float, reads_places: bool) -> None:
        """`reads_places` says that the family is known to, and is mended."""
        parts = set(body_of(model).modules())
        self._names = {module: name for name, module in model.named_modules() if module in parts}
        self._tolerance, self._reads_places = tolerance, reads_places
        self._unsplit: defaultdict[nn.Module, list[list[Tensor | None]]] = defaultdict(list)
        self._stack: list[tuple[nn.Module, Tensor | None]] = []  # each with its input
        self.calls: Counter[type] = Counter()  # of our operators, that a module makes itself
        self.finding: str | None = None

    def running(self) -> str:
        return self._name(self._stack[-1][0]) if self._stack else "its forward"

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(module: nn.Module, given: Tensor | None, output: Tensor | None) -> None:
            self._unsplit[module].append([given, None if output is None else output.clone()])

        with self._watching(lambda: None, record):
            yield

    @contextmanager
    def comparing(self, rows: Tensor, shard: Shard) -> Iterator[None]:
        """`rows` are those of the shard that hold the recorded tokens."""
        marks: list[list[int]] = []  # for each running module, the calls before it and those of its children

        def count() -> int:
            return sum(source_of(handle).forward_calls for handle in shard.handles.values())

        def compare(module: nn.Module, given: Tensor | None, output: Tensor | None) -> None:
            before, of_children = marks.pop()
            calls, kind = max(count() - before, 0), type(module)
            self.calls[kind] = min(self.calls.get(kind, calls), max(calls - of_children, 0))
            for mark in marks[-1:]:
                mark[1] += calls
            if self._unsplit[module]:
                self._compare(module, rows, given, output)

        def notice() -> None:
            self.finding = (
                self.finding or f"{self.running()} takes a token's place in the shard for its position"
            )

        places = nullcontext() if self._reads_places else _Places(len(shard.indices), notice)
        with self._watching(lambda: marks.append([count(), 0]), compare), places:
            yield

    def _compare(self, module: nn.Module, rows: Tensor, given: Tensor | None, output: Tensor | None) -> None:
        """A right output is replaced by the recorded one, so that rounding does not add up."""
        was_given, wanted = self._unsplit[module].pop(0)
        if output is None or wanted is None or (dim := _token_dimension(output, wanted)) is None:
            return
        if not differ(output.index_select(dim, rows), wanted, self._tolerance):
            if output.is_contiguous():
                output.index_copy_(dim, rows, wanted)
            return
        inherits = False
        if (
            given is not None
            and was_given is not None
            and (dim := _token_dimension(given, was_given)) is not None
        ):
            inherits = differ(given.index_select(dim, rows), was_given, self._tolerance / 10)
        if not inherits and self.finding is None:
            self.finding = (
                f"{self._name(module)} gives other outputs on a shard, so it mixes tokens in a way that "
                "ringspan does not intercept, or ignores position_ids"
            )

    def _name(self, module: nn.Module) -> str:
        return f"{self._names[module]} ({type(module).__name__})"

    @contextmanager
    def _watching(self, before: Callable[[], None], after: Callable[..., None]) -> Iterator[None]:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            given = _first_states((args, kwargs))
            self._stack.append((module, None if given is None else given.clone()))
            before()

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            after(module, self._stack.pop()[1], _first_states(output))

        with ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield


def _token_dimension(split: Tensor, unsplit: Tensor) -> int | None:
    """The shard is longer than the document, and no other size differs."""
    dims = [i for i, (a, b) in enumerate(zip(split.shape, unsplit.shape, strict=False)) if a != b]
    return dims[0] if len(dims) == 1 and split.dim() == unsplit.dim() else None
