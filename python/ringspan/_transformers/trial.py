"""Finds out whether a model's class and config are right on shards, by trying a miniature of them.

The miniature runs on one document as transformers would run it. Then it runs under our hooks, behind a second
document, on a shard whose runs lie out of order. Whatever mixes tokens without going through us, or
reads a token's place, then gives other outputs. The innermost module that gets the right input and gives a
wrong output is named. The trial is local, and touches nothing of the caller's model.
"""

import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ringspan._batches.packed import read_batch
from ringspan._distributed.communicator import Communicator
from ringspan._fields import Fields
from ringspan._handles import handle_of
from ringspan._parallelism.state import ParallelState, Placement
from ringspan._transformers import hooks, recurrent, router
from ringspan._transformers.anatomy import class_of, decoder_of, numbers_of, text_config
from ringspan._transformers.attention import UNSHARDED
from ringspan._transformers.families import family_of
from ringspan._transformers.findings import Findings, Logits, mixers_in
from ringspan._transformers.miniature import draw_weights, miniatures
from ringspan._transformers.sharder import Sharder
from ringspan._transformers.witness import Witness, differ

_TOKENS, _TOKENS_BEFORE = 23, 14
_RUNS = [(29, 37), (16, 17), (0, 6), (24, 29), (17, 19), (6, 16), (19, 24)]
_OTHER_LOGITS = "its forward does more to the decoder's output than to apply the head, scale and cap"


class CannotTry(NotImplementedError):
    """The miniature does not run even when it is not split, at least on this device."""


_lock = threading.RLock()
_known: dict[object, Findings] = {}


def findings_for(model: Any, device: torch.device) -> Findings:
    """Raises NotImplementedError, with the cause, if the model would be wrong on shards."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    code = frozenset(vars(kind).get("forward") for kind in kinds)
    key = class_of(model), code, repr((model.config.to_dict(), numbers_of(model)))
    with _lock:
        if key not in _known:
            with _isolated(device):
                _known[key] = _try_miniatures(model, device)
        return _known[key]


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        stack.callback(random.setstate, random.getstate())
        for context in (
            *(
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.no_grad(),
                recurrent.plain_forms(),
            ),
            *(torch.autocast(device.type, enabled=False), torch.device("cpu")),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            stack.enter_context(context)
        yield


def _try_miniatures(model: Any, device: torch.device) -> Findings:
    name, failure = class_of(model).__name__, None
    try:
        for miniature in miniatures(model, device):
            try:
                trial = _Trial(miniature, device)
            except Exception as error:
                failure = error
                continue
            return trial.findings()
    except _Refusal as refusal:
        raise NotImplementedError(f"{name} cannot be split: {refusal}") from refusal.__cause__
    except Exception as error:
        failure = error
    raise CannotTry(
        f"{name} cannot be split, since a copy of it with random weights does not run: {failure!r}. "
        "The class must be built from its config alone, and take input_ids and labels"
    ) from failure


class _Refusal(Exception):
    pass


def _check_loss(loss: Tensor | None, logprobs: Tensor) -> None:
    if loss is None or differ(loss, -logprobs.mean(), 1e-5):
        raise _Refusal("its loss is not the cross-entropy of the next token")


class _Trial:
    def __init__(self, model: Any, device: torch.device) -> None:
        """Raises if the model does not run as it is."""
        self.model, self.device = model.eval(), device
        self.tolerance = 2e-4 if device.type == "cpu" else 1e-2  # a GPU may multiply in TF32
        generator, vocabulary = torch.Generator().manual_seed(0), text_config(model).vocab_size
        self.ids = torch.randint(min(vocabulary, 1000), (1, _TOKENS_BEFORE + _TOKENS), generator=generator)
        for place, name in zip((-19, -12, -6), ("bos", "eos", "pad"), strict=True):
            special = getattr(text_config(model), f"{name}_token_id", None)
            special = special[0] if isinstance(special, list) and special else special
            if isinstance(special, int) and 0 <= special < vocabulary:
                self.ids[0, place] = special
        recurrent.intercept(model)
        self.logits = self._fit_logits()

    def _unsplit(self, **options: Any) -> Any:
        ids = self.ids[:, _TOKENS_BEFORE:].to(self.device)
        return self.model(input_ids=ids, labels=ids, use_cache=False, return_dict=True, **options)

    def _logprobs(self, logits: Tensor) -> Tensor:
        targets = self.ids[0, _TOKENS_BEFORE + 1 :].to(self.device)
        return -F.cross_entropy(logits[0, :-1].float(), targets, reduction="none")

    def _logits_of(self, first: float, others: float) -> list[float]:
        """Has the head give these numbers for the first token and the others. Returns what the model makes of
        them."""

        def replace(module: Any, inputs: Any, output: Tensor) -> Tensor:
            made = torch.full_like(output, others)
            made[:, 0] = first
            return made

        with self.model.get_output_embeddings().register_forward_hook(replace):
            logits: list[float] = self._unsplit().logits[0, :2].amax(-1).tolist()
        return logits

    def _fit_logits(self) -> Logits:
        small, huge, seen = 2.0**-20, 2.0**60, dict[str, Tensor]()
        with (
            self.model.get_output_embeddings().register_forward_pre_hook(
                lambda *x: seen.update(given=x[1][0])
            ),
            decoder_of(self.model).register_forward_hook(lambda *x: seen.update(hidden=x[2][0])),
        ):
            top, scale = self._logits_of(huge, small)
        scale, hidden, given = scale / small, seen.get("hidden"), seen.get("given")
        before = 1.0
        if (
            hidden is not None
            and given is not None
            and hidden.shape == given.shape
            and not torch.equal(hidden, given)
        ):
            before = float(given.double().norm() / hidden.double().norm())
        is_capped = top < scale * huge / 2
        return Logits(1.0 if abs(scale - 1) < 1e-6 else scale, top if is_capped else None, before)

    def findings(self) -> Findings:
        if (cap := self.logits.softcap) is not None:
            at_cap = self._logits_of(cap / self.logits.scale, 0)[0]
            if not math.isclose(at_cap, cap * math.tanh(1), rel_tol=1e-4):
                raise _Refusal(_OTHER_LOGITS)
        self.found = Findings(self.logits, mixers=frozenset(mixers_in(decoder_of(self.model))))
        self._compare_until_right(self._draw_again, self._carry_the_shard)
        self.model.train()
        self._compare_until_right(self._draw_again)
        has_balance_loss, router_refusal = self._try_router()
        return self.found._replace(has_balance_loss=has_balance_loss, router_refusal=router_refusal)

    def _compare_until_right(self, *remedies: Callable[[], None]) -> None:
        for remedy in remedies:
            with suppress(_Refusal):
                return self._compare()
            remedy()
        return self._compare()

    def _carry_the_shard(self) -> None:
        self.found = self.found._replace(drops_keywords=True)

    def _draw_again(self) -> None:
        """Rounding may have sent a token to another expert."""
        draw_weights(self.model, self.device, 1 + self.model.training)

    def _compare(self) -> None:
        """Only the loss is checked if training draws noise that cannot be switched off."""
        model, state = self.model, torch.get_rng_state()
        witness = Witness(
            model, self.tolerance, reads_places=family_of(text_config(model)).mend_queries is not None
        )
        with witness.recording():
            unsplit = self._unsplit()
        if unsplit.logits is None:
            raise _Refusal("its forward is not that of transformers, and gives no logits")
        want = self._logprobs(unsplit.logits)
        if not torch.equal(state, torch.get_rng_state()) and not torch.equal(
            unsplit.logits, self._unsplit().logits
        ):
            return _check_loss(unsplit.loss, want)
        try:
            got = self._split(witness)
        except Exception as error:
            cause = "it does not get the model's arguments" if str(error) == UNSHARDED else error
            raise _Refusal(witness.finding or f"{witness.running()} fails on a shard: {cause}") from error
        if witness.finding:
            raise _Refusal(witness.finding)
        if differ(got, want, self.tolerance):
            raise _Refusal(_OTHER_LOGITS)
        _check_loss(unsplit.loss, want)
        self.found = self.found._replace(calls=self.found.calls or witness.calls)

    def _split(self, witness: Witness) -> Tensor:
        """Returns the second document's log-probs."""
        model, alone = self.model, Communicator()
        state = ParallelState(alone, alone, "sum")
        state.device = self.device
        forward = hooks.install(model, state, self.found)
        try:
            forward.decoder.without_probes()  # the trial finds all that they would
            given = {"input_ids": self.ids, "labels": self.ids, "lengths": [_TOKENS_BEFORE, _TOKENS]}
            sharder = Sharder(model, alone, "auto", {"layout": [_RUNS]})
            batch, _ = sharder.shard(read_batch(given, Fields()), Placement(self.device, alone), 1.0, 0)
            rows = batch.plan.indices.argsort()[_TOKENS_BEFORE:].to(self.device)
            with witness.comparing(rows, batch.shard):
                logprobs = model(**batch).logprobs
            assert batch.shard.rows is not None
            by_row = logprobs.new_zeros(self.ids.size(1)).index_copy(0, batch.shard.rows, logprobs)
            picked: Tensor = by_row[rows[:-1]]
            return picked
        finally:
            hooks.remove(model, forward)

    def _try_router(self) -> tuple[bool, str | None]:
        """Returns whether `output_router_logits` adds a balance loss, and why it is refused, if it is."""
        name = type(self.model).__name__
        refusal = f"{name}'s balance loss is not the usual one; switch output_router_logits off"
        if not hasattr(text_config(self.model), "output_router_logits"):
            return False, f"{name} has no output_router_logits"
        try:
            output = self._unsplit(output_router_logits=True)
            added, tolerance = (
                output.loss + self._logprobs(output.logits).mean(),
                1e-5 * abs(float(output.loss)),
            )
            if not torch.is_tensor(output.get("aux_loss")):
                return False, None if abs(added) < tolerance else refusal
            logits, alone = (
                [x.reshape(-1, x.size(-1)) for x in output.router_logits],
                handle_of(Communicator()),
            )
            ours = router.balance_loss(logits, router.setting(self.model, "num_experts_per_tok"), alone).whole
            is_added = abs(added - router.setting(self.model, "router_aux_loss_coef") * ours) < tolerance
            return True, None if is_added and not differ(ours, output.aux_loss, 1e-5) else refusal
        except Exception as error:
            return False, f"{refusal} ({error})"
