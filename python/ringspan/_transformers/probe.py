"""Finds out whether a layer with code of the user's mixes tokens outside transformers' attention interface.

Before its first call, the layer runs twice with our operators treating each token alone, the second time
with half of the tokens changed. If the other half's outputs change too, it would be wrong on a shard.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from ringspan._distributed.consistency import raise_on_all_ranks
from ringspan._planning.layer import source_of
from ringspan._transformers.carrier import carrying
from ringspan._transformers.chunked_mlp import ChunkedForward
from ringspan._transformers.families import FULL
from ringspan._transformers.shard import KEYWORD

_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.")


class Probe:
    """A layer's forward pre-hook, which runs when FSDP has gathered the layer's weights."""

    def __init__(self, forwards: list[object]) -> None:
        self.forwards = forwards
        self.has_run = False  # a probe never runs inside a compiled graph
        self.passed: set[bool] = set()  # the values of layer.training for which it has passed

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or layer.training in self.passed or KEYWORD not in kwargs:
            return
        self.has_run, shard = True, copy.copy(kwargs[KEYWORD])
        shard.is_probe = True
        with carrying(shard):
            mixes = _mixes_tokens(layer, args, kwargs | {KEYWORD: shard})
        if mixes:
            refuse_own_attention(shard.handles[FULL], f"a {type(layer).__name__} mixes tokens, but not")
        if mixes is not None:
            self.passed.add(layer.training)


def attach_probe(layer: nn.Module) -> Probe | None:
    """Attaches a probe if the layer has code of the user's. It keeps that probe until the code is
    replaced."""
    forwards: list[object] = [x.forward for x in layer.modules() if _has_users_forward(x)]
    probe = next((hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, Probe)), None)
    if probe is not None and probe.forwards == forwards:
        return probe
    remove_probe(layer)
    if not forwards:
        return None
    layer.register_forward_pre_hook(probe := Probe(forwards), with_kwargs=True)
    return probe


def remove_probe(layer: nn.Module) -> None:
    for key in [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, Probe)]:
        del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]


def refuse_own_attention(handle: Tensor, finding: str, note: str = "") -> NoReturn:
    error = NotImplementedError(
        f"{finding} through transformers' attention interface; a layer that computes attention itself sees "
        "only this rank's tokens, so make it call ALL_ATTENTION_FUNCTIONS[config._attn_implementation] "
        f"with its keyword arguments{note}"
    )
    raise_on_all_ranks(source_of(handle).comm, error)


def _has_users_forward(module: nn.Module) -> bool:
    """A quantized Linear is taken on trust. `functools.wraps` copies a function's module, not its globals."""
    forward = type(module).forward
    homes = forward.__module__, getattr(forward, "__globals__", {}).get("__name__", "")
    is_unchanged = isinstance(vars(module).get("forward"), ChunkedForward | None)
    is_librarys = is_unchanged and all(home.startswith(_LIBRARIES) for home in homes)
    return not is_librarys and not isinstance(module, nn.Linear)


def _mixes_tokens(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Returns None if the layer hands back its input untouched, as under layer drop, since that shows
    nothing."""
    states = args[0] if args else kwargs["hidden_states"]
    device = states.device

    def run(changed: Tensor | None) -> Tensor | None:
        given = states.clone()
        if changed is not None:
            # Each becomes similar to the next token, so that even a sharp attention would fall on it.
            rows = _local(given)
            rows[:, changed] = (rows.roll(-1, 1) + rows.flip(-1) / 4)[:, changed]
        version = given._version
        with _leaving_no_trace(layer, device):
            if args:
                output = layer.forward(given, *args[1:], **kwargs)
            else:
                output = layer.forward(**kwargs | {"hidden_states": given})
        output = output[0] if isinstance(output, tuple) else output
        return None if output is given and given._version == version else _local(output)

    # Selective checkpointing would record these operations, and miss them in its recomputation.
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        if (before := run(None)) is None:
            return None
        draws = torch.rand(before.size(1), generator=torch.Generator().manual_seed(0), device="cpu")
        changed = (draws < 0.5).to(device)
        changed[:1], changed[1:2] = True, False
        if (after := run(changed)) is None:
            return None
        # Experts may round a token differently beside other tokens.
        casts = torch.is_autocast_enabled(device.type)
        rounding = torch.finfo(torch.get_autocast_dtype(device.type) if casts else before.dtype).eps
        before, after = before[:, ~changed].float(), after[:, ~changed].float()
        return bool(((after - before).norm(dim=-1) > max(rounding, 3e-5) * before.norm(dim=-1)).any())


@contextmanager
def _leaving_no_trace(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """Restores generators and buffers afterwards. Meanwhile it switches dropout off, and fills weights that
    are all 0, since those could hide a new branch."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # it would keep casts that have no gradient
        for module in layer.modules():
            if isinstance(module, nn.Dropout):
                undo.callback(module.train, module.training)
                module.eval()
            for name, buffer in module.named_buffers(recurse=False):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        for weight in (_local(x.data) for x in layer.parameters()):
            is_plain = type(weight) is Tensor and weight.is_floating_point() and not weight.is_meta
            if is_plain and not weight.any():
                undo.callback(weight.copy_, weight.clone())
                weight.fill_(0.1)
        yield


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
