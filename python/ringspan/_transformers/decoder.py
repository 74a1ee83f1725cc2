"""Calls the model's decoder on a shard. It gives each rank random draws of its own, and checks that the
layers mix tokens only through ringspan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ringspan._device import is_capturing
from ringspan._parallelism import randomness
from ringspan._parallelism.state import ParallelState
from ringspan._planning.layer import source_of
from ringspan._transformers.anatomy import decoder_of, stack_of, text_config
from ringspan._transformers.carrier import attach_carrier, remove_carrier
from ringspan._transformers.findings import Findings, mixers_in
from ringspan._transformers.probe import Probe, attach_probe, refuse_own_attention, remove_probe
from ringspan._transformers.shard import KEYWORD, LayerMask, Shard


class Decoder:
    def __init__(self, model: Any, state: ParallelState) -> None:
        self.model, self.state = model, state
        self.layers: list[tuple[Probe | None, int]] = []  # each with the calls of our operators that it makes
        self.has_custom_layers = False
        self.may_draw = True  # random numbers, as far as its last call has shown

    @property
    def expected_calls(self) -> int:
        """A layer that has not been probed must show by its calls that it still goes through us."""
        return sum(
            calls if probe is None else max(calls, 1) * (not probe.has_run) for probe, calls in self.layers
        )

    def refresh(self, findings: Findings) -> None:
        """Looks at the layers again, since they may be replaced at any time.

        A layer with a forward of the user's may decide at random whether to run, and all ranks must decide
        alike. So in a model with such a layer, only the modules inside the layers draw from a forked
        generator.
        """
        base, stack = decoder_of(self.model), stack_of(self.model)
        if others := mixers_in(base, findings.mixers):
            names = ", ".join(sorted(set(others.values())))
            raise NotImplementedError(
                f"{type(self.model).__name__} has layers that are wrong on a shard: {names}"
            )
        used = stack[: getattr(text_config(self.model), "num_hidden_layers", None)]
        layers = [_unwrapped(x) for x in used if list(x.parameters())]
        self.layers = [(attach_probe(layer), findings.calls_of(layer)) for layer in layers]
        for layer in layers if findings.drops_keywords else ():
            attach_carrier(layer)
        self.has_custom_layers = any(map(_is_custom, layers))
        if self.has_custom_layers:
            for part in (x for module in (base, *layers) for x in _parts(module, stack)):
                vars(part)["_call_impl"] = _ForkedCall(part, self.state)

    def without_probes(self) -> None:
        for layer in self.model.modules():
            remove_probe(layer)
        self.layers = []

    def remove(self) -> None:
        for module in self.model.modules():
            if isinstance(vars(module).get("_call_impl"), _ForkedCall):
                del module._call_impl
            remove_probe(module)
            remove_carrier(module)

    def __call__(self, forward: Callable[..., Any], arguments: dict[str, Any], result: str) -> Any:
        """`forward` is the decoder's or the whole model's, and `result` names its last tensor."""
        shard: Shard = arguments[KEYWORD]
        embedding = self.model.get_input_embeddings()
        alpha = getattr(embedding, "neftune_noise_alpha", None)
        if alpha is None:
            return self._run(forward, arguments, result)
        # NEFTune's hook divides alpha by the root of the length that it sees, which should be the batch's.
        embedding.neftune_noise_alpha = alpha * (arguments["position_ids"].size(-1) / shard.columns) ** 0.5
        try:
            return self._run(forward, arguments, result)
        finally:
            embedding.neftune_noise_alpha = alpha

    def _run(self, forward: Callable[..., Any], arguments: dict[str, Any], result: str) -> Any:
        handles, device = list(arguments[KEYWORD].handles.values()), arguments["position_ids"].device
        salt = None if self.has_custom_layers else self.state.salt
        if not torch.compiler.is_compiling():
            if is_capturing(device):  # a generator cannot be forked then
                if self.may_draw or self.has_custom_layers:
                    raise NotImplementedError(
                        "a CUDA graph takes only a model of transformers' own layers, and only after a call "
                        "that drew no random numbers"
                    )
                salt = None
            shared = _before(handles, device, salt)
            try:
                output = forward(**arguments, return_dict=True)
            except (TypeError, AttributeError) as error:
                if LayerMask.__name__ in str(error):
                    refuse_own_attention(handles[0], "a layer took its mask for a tensor, and did not attend")
                raise
            finally:
                if salt is not None:
                    self.may_draw = randomness.join(device, salt, shared)
            _check_calls(handles, self.expected_calls)
            return output
        # Under torch.compile, two operators do the same. Each returns a 0 that is added to a tensor, which
        # keeps the operator in its place in the graph.
        name = "input_ids" if arguments.get("input_ids") is not None else "inputs_embeds"
        zero, shared = _before_operator(handles, arguments["position_ids"], salt)
        output = forward(**arguments | {name: arguments[name] + zero}, return_dict=True)
        last = output[result].to_local() if isinstance(output[result], DTensor) else output[result]
        zero = _after_operator(handles, last.detach(), salt, shared, self.expected_calls)
        setattr(output, result, output[result] + zero)
        return output


def _before(handles: list[Tensor], device: torch.device, salt: int | None) -> Tensor:
    for handle in handles:
        source_of(handle).forward_calls = 0
    if salt is None:
        return torch.zeros(randomness.state_bytes(device), dtype=torch.uint8, device="cpu")
    return randomness.fork(device, salt)


def _check_calls(handles: list[Tensor], expected: int) -> None:
    calls = sum(source_of(handle).forward_calls for handle in handles)
    if calls < expected:
        note = "; if a layer has no attention, call the model once before compiling it"
        refuse_own_attention(
            handles[0], f"only {calls} of the model's {expected} calls that mix tokens went", note
        )


@torch.library.custom_op("ringspan::before_decoder", mutates_args=())
def _before_operator(handles: list[Tensor], positions: Tensor, salt: int | None) -> tuple[Tensor, Tensor]:
    return positions.new_zeros(()), _before(handles, positions.device, salt)


@_before_operator.register_fake
def _(handles: list[Tensor], positions: Tensor, salt: int | None) -> tuple[Tensor, Tensor]:
    state = torch.empty(randomness.state_bytes(positions.device), dtype=torch.uint8, device="cpu")
    return positions.new_zeros(()), state


@torch.library.custom_op("ringspan::after_decoder", mutates_args=())
def _after_operator(
    handles: list[Tensor], last: Tensor, salt: int | None, shared: Tensor, expected: int
) -> Tensor:
    if salt is not None:
        randomness.join(last.device, salt, shared)
    _check_calls(handles, expected)
    return last.new_zeros(())


_after_operator.register_fake(lambda handles, last, *others: last.new_zeros(()))


class _ForkedCall:
    """Calls a module, with its hooks, on a fork of the generator."""

    def __init__(self, module: nn.Module, state: ParallelState) -> None:
        self.module, self.state = module, state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = type(self.module)._call_impl
        if torch.compiler.is_compiling():
            return call(self.module, *args, **kwargs)
        with randomness.forked(self.state.device, self.state.salt):
            return call(self.module, *args, **kwargs)


def _unwrapped(layer: nn.Module) -> nn.Module:
    """Returns the layer inside PyTorch's wrappers for checkpointing and compiling."""
    inner = layer._modules.get("_checkpoint_wrapped_module") or layer._modules.get("_orig_mod")
    return layer if inner is None else _unwrapped(inner)


def _is_custom(layer: nn.Module) -> bool:
    return "forward" in vars(layer) or not type(layer).forward.__module__.startswith("transformers.")


def _parts(module: nn.Module, stack: nn.Module) -> list[nn.Module]:
    """Returns the children that are called, except the stack of layers."""
    children = [child for child in module.children() if child is not stack]
    containers = nn.ModuleList, nn.ModuleDict
    return [
        x for child in children for x in (_parts(child, stack) if isinstance(child, containers) else [child])
    ]
