"""Everything about an attention call that can be done once: its steps, its backend, its tables on the device,
and what the ranks have to compare of it. None of this sends anything."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ringspan._backends import registry
from ringspan._backends.interface import Backend, Kind, Switches
from ringspan._backends.self_check import self_check
from ringspan._device import is_capturing, is_real_gpu, made_current
from ringspan._distributed.reports import CheckItems, digest_of
from ringspan._planning.layer import LayerPlan
from ringspan._planning.plan import Plan

_MOST_REQUESTS = 1024  # that a plan remembers, for a caller whose scale is new at each call


class Request(NamedTuple):
    """A kind of call, with the arguments that no backend needs to know."""

    kind: Kind
    backend: str = "auto"
    must_be_causal: bool = False
    returns_lse: bool = False
    has_sinks: bool = False


class Prepared:
    def __init__(self, layer: LayerPlan, request: Request) -> None:
        kind, rows = request.kind, layer.mask._rows
        layer.comm.check_device(kind.device)
        if request.must_be_causal and not all(row.causal for row in rows):
            raise ValueError("is_causal is True, but the plan's mask lets queries see later keys")
        self.nodes = layer.nodes
        self.steps = layer.pass_for(kind.batch, kind.shape, kind.backward, "exact mode" in kind.features)
        self.backend = registry.choose(request.backend, kind, rows)
        self_check(self.backend, registry.BACKENDS["cpu"], kind.device, kind.shape)
        # After an all-to-all, a rank computes other ranks' queries, whose log-sum-exp may have a gradient.
        is_exchanged = self.steps.plan.summary.ulysses_degree > 1
        self.expects_d_lse = request.returns_lse and self.backend.needs_output and is_exchanged
        self.check_items = _check_items(request, self.backend, self.expects_d_lse)
        self.digest = hash((digest_of(self.check_items), kind.backward))
        self.upload: _Upload | None = None


class _Upload:
    """The moment at which a stream has put some tables on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device)
        self.event = self.stream.record_event()
        self.others: set[torch.cuda.Stream] = set()

    def precede(self, device: torch.device) -> None:
        """Makes the current stream wait for it. Capturing a graph starts with a wait for the whole GPU."""
        stream = torch.cuda.current_stream(device)
        if stream != self.stream and stream not in self.others and not is_capturing(device):
            stream.wait_event(self.event)
            self.others.add(stream)

    def __del__(self) -> None:
        """The tables are about to be freed, and PyTorch's allocator knows only of the first stream."""
        for other in self.others:
            self.stream.wait_stream(other)


def prepared_for(layer: LayerPlan, request: Request) -> Prepared:
    if request in layer.prepared and layer.prepared[request].nodes != layer.nodes:
        del layer.prepared[request]
    if request not in layer.prepared:
        if is_capturing(request.kind.device):
            raise RuntimeError("make this call once with the same plan before you capture it in a CUDA graph")
        if len(layer.requests) >= _MOST_REQUESTS:
            layer.requests.clear()
            layer.prepared.clear()
        prepare([(layer, request)])
        layer.requests[request] = layer.requests.pop(request, None)  # the latest comes last
    prepared: Prepared = layer.prepared[request]
    if prepared.upload is not None:
        prepared.upload.precede(request.kind.device)
    return prepared


def prepare(wanted: Iterable[tuple[LayerPlan, Request]], skipped: tuple[type[Exception], ...] = ()) -> None:
    """A backend gets all of its passes at once, so that it can upload their tables together. A request that
    fails with one of the `skipped` errors is left out."""
    groups: defaultdict[tuple[Backend, torch.device], list[tuple[LayerPlan, Request, Prepared]]]
    groups = defaultdict(list)
    with torch.inference_mode(False):
        for layer, request in wanted:
            if request not in layer.prepared:
                with contextlib.suppress(*skipped):
                    made = Prepared(layer, request)
                    groups[made.backend, request.kind.device].append((layer, request, made))
        for (backend, device), group in groups.items():
            with made_current(device):
                backend.prepare([(made.steps, request.kind) for _, request, made in group])
            upload = _Upload(device) if is_real_gpu(device) else None
            for layer, request, made in group:
                layer.prepared[request], made.upload = made, upload


def plan_ahead(plan: Plan, like: Plan) -> Plan:
    """Does now what the first calls with `plan` would have to do, if they are like those with `like` so far.

    That is to plan the steps, make the kernels' work lists and upload them. It sends nothing, and may run on
    another thread while `like` is in use. Returns `plan`.
    """
    if not isinstance(plan, Plan) or not isinstance(like, Plan):
        raise TypeError("plan_ahead takes two plans")
    layers = zip(plan._layers or [plan], like._layers or [like], strict=False)
    prepare_ahead({new._layer: old._layer.requests for new, old in layers})
    return plan


def prepare_ahead(layers: Mapping[LayerPlan, dict[Request, None]], with_backward: bool = True) -> None:
    """Prepares each layer for the requests that other plans have had with their latest batch size. From here
    on it adds its own to those. If one does not suit it, the call that really fails will say why."""
    switches, wanted = Switches.now(), []
    for layer, requests in layers.items():
        layer.requests, known = requests, list(requests)
        wanted += [
            (layer, request._replace(kind=request.kind._replace(switches=switches)))
            for request in known
            if request.kind.batch == known[-1].kind.batch and (with_backward or not request.kind.backward)
        ]
    prepare(dict.fromkeys(wanted), skipped=(ValueError, NotImplementedError))


def _check_items(request: Request, backend: Backend, expects_d_lse: bool) -> CheckItems:
    kind = request.kind
    return {
        "the batch size": kind.batch,
        "the number of heads": kind.shape.heads,
        "the number of KV heads": kind.shape.kv_heads,
        "the head size": kind.shape.dim,
        "the value heads' size": kind.shape.value_dim,
        "the type": kind.shape.dtype,
        "the device": kind.device.type,
        "the scale": kind.scale,
        "the soft cap": kind.softcap,
        "having the ALiBi slopes": "alibi_slopes" in kind.features,
        "having the sinks": request.has_sinks,
        "the dropout": kind.dropout,
        "exact mode": "exact mode" in kind.features,
        "having a bias": "bias" in kind.features,
        "having a score_mod": "score_mod" in kind.features,
        "the backend": backend.name,
        "return_lse, which this backend needs alike": expects_d_lse,
        "the instruction set, which exact mode needs alike": (
            "exact mode" in kind.features and backend.instructions(kind.device)
        ),
    }
