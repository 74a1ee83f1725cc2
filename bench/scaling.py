"""Attention beside the machine's peak and beside itself. These ratios are near 1, so they are timed more
often."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from measure import Contender, Row, medians, mpirun, peak, samples

from attention import Work, inputs, ratio

SAMPLES_PER_ROUND = 3


def at_once(first: Contender, second: Contender) -> Contender:
    """Two runs that share nothing but the machine. As with two ranks, the slower one counts."""

    def contender() -> list[float]:
        with ThreadPoolExecutor() as pool:
            times = [pool.submit(first), pool.submit(second)]
        return [max(pair) for pair in zip(times[0].result(), times[1].result(), strict=True)]

    return contender


def one_and_two(tokens: int, rounds: int) -> Iterator[Row]:
    work, name = Work((tokens,), turn_repeats=1), f"Causal, {tokens} tokens"
    with inputs(work) as x:
        one = x.ours(1)
        pairs = {"threads": x.ours(1, 2), "MPI": x.ours(1, 2, mpirun(2)), "apart": at_once(one, one)}
        seconds = samples({"peak": peak(1), "one": one, **pairs}, rounds)
    s = {key: work.gigaflops / value for key, value in medians(seconds).items()}
    yield ratio(f"{name}, 1 thread", s["one"], "FMA peak", s["peak"] / work.gigaflops)
    fastest = work.gigaflops / min(seconds["one"])
    yield ratio(f"{name}, 1 thread, fastest runs", fastest, "FMA peak", 1 / min(seconds["peak"]))
    yield ratio(f"{name}, 2 unconnected runs at once", 2 * s["apart"], "twice our one rank", 2 * s["one"])
    for transport in ("threads", "MPI"):
        yield ratio(f"{name}, 2 ranks over {transport}", s[transport], "the unconnected runs", 2 * s["apart"])


def run(rounds: int) -> Iterator[Row]:
    yield from one_and_two(4096, SAMPLES_PER_ROUND * rounds)
    yield from one_and_two(8192, rounds)
    name = "Causal, 4096 tokens"
    with inputs(Work((4096,))) as x, inputs(Work((4096,), type="bf16")) as half:
        s = x.speeds(SAMPLES_PER_ROUND * rounds, fp32=x.ours(), bf16=half.ours())
        yield ratio(f"{name}, bf16", s["bf16"], "our fp32", s["fp32"])
