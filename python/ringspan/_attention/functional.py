"""The public `attention` function."""

from typing import Literal, overload

from torch import Tensor

from ringspan._attention.operators import PerHead, attend, check_tensors
from ringspan._planning.plan import Plan, handle_for


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[False] = False,
    exact: bool = False,
    backend: str = "auto",
    *,
    bias: Tensor | None = None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    *,
    return_lse: Literal[True],
    exact: bool = False,
    backend: str = "auto",
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    exact: bool = False,
    backend: str = "auto",
    *,
    bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends this rank's queries to every key that the plan's mask lets them see.

    Collective, forward and backward: every rank calls it, also one that holds no token. If the ranks'
    arguments differ, or one rank's are wrong, all get the same error.

    A score is `softcap * tanh(scale * q.k / softcap) - slope * |distance| + bias`. A query that sees no key
    gets output 0 and, without sinks, log-sum-exp -inf.

    Args:
        q, k, v: shards, as [batch, heads, tokens, dim] or [tokens, heads, dim]. k and v may have fewer heads.
        sinks: a logit for each head that joins the softmax's sum. Its gradient is this rank's share.
        dropout_p: the same pairs are dropped at every degree, as long as the ranks' CPU generators are alike.
        return_lse: also gives the log-sum-exp, which is differentiable and has the shape of `q[..., 0]`.
        exact: a document's results have the same bits however it is split and packed.
        backend: "cpu", "cuda", "cudnn", "flash", "flex", or "auto" to pick by what the call needs.
        bias: a constant that broadcasts to [batch, heads, tokens, tokens] of the whole sequence.
    """
    handle = handle_for(plan)
    check_tensors(handle, q, k, v, packed=True)
    packed = q.dim() == 3
    if packed:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse = attend(
        q,
        k,
        v,
        handle,
        scale,
        softcap,
        alibi_slopes,
        sinks,
        bias,
        dropout_p,
        backend,
        exact=exact,
        returns_lse=return_lse,
    )
    if packed:
        out, lse = out.squeeze(0).transpose(0, 1), lse.squeeze(0).transpose(0, 1)
    return (out, lse) if return_lse else out
