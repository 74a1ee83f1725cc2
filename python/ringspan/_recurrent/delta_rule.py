"""The gated delta rule on a shard.

The layer is linear in its values and its starting state together. A section that resumes does not know that
state yet. So it gets more columns of values, all zero, and starts from [0, I]. In those columns the kernel
then returns how each output reads the starting state, and the section's transition.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringspan._recurrent.kernel_calls import Kernel, KernelCall, KernelCalls, takes_packed
from ringspan._recurrent.routes import Collective
from ringspan._recurrent.scan import starting_states
from ringspan._recurrent.steps import Steps

_CHUNK = 64


def delta_rule(
    collective: Collective,
    steps: Steps,
    kernel: Kernel,
    options: dict[str, Any],
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
) -> Tensor:
    """All tensors are [rows, heads, ...]."""
    key_dim, (heads, value_dim) = k.size(2), v.shape[1:]

    def run(call: KernelCall, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        state, packing = None, {"cu_seqlens": call.cu_seqlens, "cu_seqlens_cpu": call.cu_seqlens_cpu}
        if call.is_real is not None:  # padding leaves the state as it is
            g, beta = (x.where(call.is_real.view(*x.shape[:2], *[1] * (x.dim() - 2)), 0) for x in (g, beta))
        if call.sections[0].start is not None:
            identity = torch.eye(key_dim, dtype=torch.promote_types(v.dtype, torch.float32), device=v.device)
            v = F.pad(v, (0, key_dim))
            state = F.pad(identity, (value_dim, 0)).expand(len(call.sections), heads, -1, -1)
        return kernel(
            *(q, k, v),
            g=g,
            beta=beta,
            initial_state=state,
            output_final_state=any(section.end is not None for section in call.sections),
            **options,
            **({} if call.cu_seqlens is None else packing),
        )

    def trial(values: Tensor, call: KernelCall) -> Any:
        keys, gates, rates = (x.new_ones(*values.shape[:2], *x.shape[1:]) for x in (k, g, beta))
        return run(call, keys / key_dim, keys / key_dim, values, 0 * gates, rates)[0]

    calls = steps.derived(KernelCalls, takes_packed(kernel, v, trial), _CHUNK, True)
    outputs, maps = [], dict[int, tuple[Tensor, Tensor | None]]()
    for call, inputs in calls.inputs(q, k, v, g, beta):
        out, finals = run(call, *inputs)
        outputs.append(
            out.flatten(0, 1).split_with_sizes([value_dim, key_dim], 2)
            if out.size(3) > value_dim
            else [out.flatten(0, 1)]
        )
        continued = [(i, x) for i, x in enumerate(call.sections) if x.end is not None]
        for (_, section), final in zip(continued, _picked(finals, [i for i, _ in continued]), strict=True):
            assert section.end is not None
            maps[section.end] = (
                (final, None) if section.start is None else (final[..., :value_dim], final[..., value_dim:])
            )
    if not steps.has_cuts:
        return calls.output([out for (out,) in outputs])

    shapes = (key_dim, value_dim), (key_dim, key_dim)
    states, tie = starting_states(collective, steps, maps, shapes, outputs[0][0])
    parts = [tie]
    for call, (out, *reading) in zip(calls.calls, outputs, strict=True):
        if not reading:
            parts.append(out)
            continue
        pieces = (x.transpose(0, 1).split_with_sizes(call.spaces, 1) for x in (out, *reading))
        for section, own, reads in zip(call.sections, *pieces, strict=True):
            assert section.start is not None
            parts.append(
                own.baddbmm(reads, states[section.start].to(own.dtype)).to(own.dtype).transpose(0, 1)
            )
    return calls.output(parts)


def _picked(finals: Tensor | None, entries: list[int]) -> list[Tensor]:
    """Indexing would give each entry a gradient as large as all of them."""
    if finals is None or not entries:
        return []
    each = finals.unbind()
    return [each[i] for i in entries]
