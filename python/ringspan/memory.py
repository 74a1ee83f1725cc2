"""Prints the memory that a rank needs to train a model at a length and a degree. It needs no GPU, and reads
only the model's config."""

import argparse
import sys
from collections.abc import Sequence

from ringspan._command import BadInput, exit_code, require

_MOST_TOKENS, _MOST_RANKS = 1 << 26, 1 << 12
_NAMES = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer": "AdamW's moments",
    "communication": "DDP's or FSDP's buffers",
    "activations": "Activations",
    "on_device": "On each device",
    "on_host": "Offloaded to its host",
}


def _count(text: str) -> int:
    """As 4096, 128K or 1M."""
    unit = {"k": 1 << 10, "m": 1 << 20}.get(text[-1:].lower())
    digits = text[:-1] if unit else text
    if not digits.isdecimal() or int(digits) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no count, such as 4096, 128K or 1M")
    return int(digits) * (unit or 1)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m ringspan.memory", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, or a name on the hub")
    add("--tokens", required=True, type=_count, help="of one micro-batch of a group, as 4096, 128K or 1M")
    add("--cp", dest="degree", type=_count, default=1, metavar="N", help="the ranks of a group")
    add("--dp", dest="replicas", type=_count, default=1, metavar="N", help="the number of groups")
    add("--fsdp", action="store_true", help="FSDP2 over all ranks, in place of DDP")
    add("--precision", choices=("mixed", "bf16", "fp32"), default="mixed", help="mixed has fp32 weights")
    add("--no-checkpointing", dest="checkpointing", action="store_false", help="keep all activations")
    add("--offload", action="store_true", help="keep the layers' inputs on the host")
    add("--mlp-chunk", type=_count, metavar="N", help="compute MLPs on so many tokens at a time")
    add("--lora-rank", type=_count, default=0, metavar="N", help="train LoRA on all linear layers")
    add("--cpu", dest="on_gpus", action="store_false", help="the ranks are CPUs")
    return parser.parse_args(arguments)


def _print_budget(model: str, **settings: object) -> None:
    require("transformers", "transformers", *["peft"] * bool(settings["lora_rank"]))
    from transformers import AutoConfig

    from ringspan._training.dry_run import Run, budget_of

    run = Run(**settings)  # type: ignore[arg-type]
    if run.offload and not run.checkpointing:
        raise BadInput("--offload moves what checkpointing keeps; leave --no-checkpointing out")
    if not 2 <= run.tokens <= _MOST_TOKENS or run.degree > _MOST_RANKS:
        raise BadInput(f"it takes 2 to {_MOST_TOKENS >> 20}M tokens, and a --cp of up to {_MOST_RANKS}")
    try:
        budget = budget_of(AutoConfig.from_pretrained(model), run)
    except (NotImplementedError, OSError, ValueError) as error:
        raise BadInput(f"{model}: {error}") from None
    for field, name in _NAMES.items():
        if size := getattr(budget, field):
            print(f"{name:<24}{size / 2**30:9.2f} GiB")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    return exit_code("memory", lambda: _print_budget(**vars(options)))


if __name__ == "__main__":
    sys.exit(main())
