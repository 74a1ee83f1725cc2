"""A rank's measured memory under MPI, by degree and by length, on a small random Llama."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import runs
import torch
import transformers
from measure import Row, mpirun, output_of
from runs import MIB
from training import MODEL

VOCABULARY, TOKENS, LONG, CAP = 512, 20480, 131072, 384 * MIB
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_key_value_heads": 1}


def small_model(folder: Path, layers: int, heads: int) -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=LONG,
        **SHAPE,
    )
    factory: Any = transformers.AutoModelForCausalLM
    factory.from_config(config).save_pretrained(folder)
    return folder


def scaling(folder: Path) -> Iterator[Row]:
    """Activation memory is the largest rank's peak, less the peak of the same run on 16 tokens."""
    model, errors, losses = small_model(folder / "deep", 12, 2), [], []

    def activations(tokens: int, degree: int) -> int:
        data = runs.write_row(folder / "row.jsonl", [16], VOCABULARY)
        idle = runs.ours(model, data, 1, launcher=mpirun(degree))
        runs.write_row(data, [tokens], VOCABULARY)
        run = runs.ours(model, data, 1, launcher=mpirun(degree))
        plan = output_of(
            *mpirun(degree), *runs.train_command(model, data, str(folder / "none"), 1, "--dry-run")
        )
        errors.append(abs(float(re.findall(r"total +(\S+)", plan)[0]) * MIB / max(run.peaks) - 1))
        losses.append(run.losses[0])
        return max(run.peaks) - max(idle.peaks)

    sizes = {degree: activations(TOKENS, degree) for degree in (1, 2, 4, 8)}
    assert all(math.isclose(loss, losses[0], rel_tol=1e-5) for loss in losses)
    for degree in (2, 4, 8):
        work = f"Activations at {TOKENS} tokens, degree {degree}"
        yield Row(
            work,
            f"{sizes[degree] / MIB:.0f} MiB",
            f"degree 1: {sizes[1] / MIB:.0f}",
            "of the unsplit run's",
            sizes[degree] / sizes[1],
        )
    tenth = activations(TOKENS // 10, 2)
    yield Row(
        f"Activations at {TOKENS} tokens, degree 2",
        f"{sizes[2] / MIB:.0f} MiB",
        f"a tenth of the tokens: {tenth / MIB:.0f}",
        "times as much",
        sizes[2] / tenth,
    )
    yield Row("`--dry-run` for these five runs", "", "", "% off the real peak, at worst", 100 * max(errors))


def under_a_cap(folder: Path) -> Row:
    model, data = small_model(folder / "two", 2, 1), runs.write_row(folder / "long.jsonl", [LONG], VOCABULARY)
    try:
        runs.ours(model, data, 1, cap=CAP)
        raise AssertionError("the unsplit run fits under the cap")
    except RuntimeError as refusal:
        assert "even with recomputation" in str(refusal)
    whole, split = (
        runs.ours(model, data, 1, "--recompute", "on"),
        runs.ours(model, data, 1, launcher=mpirun(8), cap=CAP),
    )
    assert math.isclose(whole.losses[0], split.losses[0], rel_tol=1e-5) and whole.peaks[0] > CAP
    work = f"One step on a document of {LONG} tokens, degree 8, {CAP // MIB} MiB a process"
    baseline = f"unsplit, recomputing: {whole.peaks[0] / MIB:.0f} MiB (refused under the cap)"
    return Row(work, f"{max(split.peaks) / MIB:.0f} MiB", baseline, "of the cap", max(split.peaks) / CAP)


def state(folder: Path) -> Iterator[Row]:
    """SmolLM2-135M on 16 tokens, loading and saving included, less the same run of a tiny model."""
    data, tiny = runs.write_row(folder / "short.jsonl", [16], VOCABULARY), small_model(folder / "one", 1, 1)

    def held(dp: int, cp: int) -> float:
        flags = ["--dp", dp, "--save-every", 1]
        real, idle = (
            max(runs.ours(m, data, 1, *flags, launcher=mpirun(dp * cp)).peaks) for m in (MODEL, tiny)
        )
        return (real - idle) / MIB

    whole = held(1, 1)
    for dp, cp in [(1, 2), (2, 2), (2, 4)]:
        size = held(dp, cp)
        work = f"State of SmolLM2-135M, `--dp {dp} --cp {cp}`"
        gathered = f"one rank: {whole:.0f}; over {dp * cp} ranks: {whole / dp / cp:.0f}"
        yield Row(work, f"{size:.0f} MiB", gathered, "MiB above its share", size - whole / dp / cp)


def run(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from scaling(Path(folder))
        yield under_a_cap(Path(folder))
        yield from state(Path(folder))
