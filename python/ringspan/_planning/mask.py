"""Which keys each query sees, in indices of the whole sequence."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan._native import (
    CData,
    create,
    ffi,
    integer,
    integers,
    lib,
    never_compiled,
    new_options,
    pointer_to,
)
from ringspan._planning.block_masks import Blocks, PartialBlocks
from ringspan._planning.flex_mods import MaskMod, TilePredicate, reads_row, tile_predicate

Integers = Iterable[int] | Tensor
_UNCUT = (1 << 63) - 1
_MOST_ROWS = 1 << 16


class Complexity(IntEnum):
    """What a mask requires of a kernel, from least to most."""

    ONE_BLOCK = lib.RSP_ONE_BLOCK
    MANY_BLOCKS = lib.RSP_MANY_BLOCKS
    WINDOWS = lib.RSP_WINDOWS
    PREDICATE = lib.RSP_PREDICATE


class RowMask:
    """The mask of one batch row, or of all rows as one sequence, which the C library holds as an rsp_mask."""

    def __init__(self, constructor: Callable[..., int], *arguments: Any) -> None:
        self.pointer = mask = create("rsp_mask", constructor, *arguments)
        self.tokens: int = lib.rsp_mask_tokens(mask)
        self.pairs: int = lib.rsp_mask_pairs(mask)
        self.documents: int = mask.documents.count
        self.lengths_hash: int = mask.lengths_hash
        self.hash: int = mask.hash
        self.causal: bool = lib.rsp_py_mask_is_causal(mask)
        self.complexity = Complexity(lib.rsp_py_mask_complexity(mask))
        # Whether the caller's slices have ALiBi offsets, which positions do not show.
        self.has_offsets = False

    @functools.cached_property
    def positions(self) -> Tensor:
        positions = torch.empty(self.tokens, dtype=torch.int64, device="cpu")
        lib.rsp_mask_positions(self.pointer, pointer_to(positions))
        return positions

    def filter(self, keep: TilePredicate, beside: "RowMask | None" = None) -> "RowMask":
        """The result also gets the slices of `beside`, which share no pair with this mask.

        An exception cannot pass through C, so one from `keep` is stored and raised again afterwards.
        """
        kept = torch.empty(0)  # C reads it after the callback has returned
        failures: list[BaseException] = []

        def evaluate(q0: int, q1: int, k0: int, k1: int) -> CData:
            nonlocal kept
            try:
                kept = keep(range(q0, q1), range(k0, k1)).cpu().expand(q1 - q0, k1 - k0).contiguous()
                return pointer_to(kept)
            except BaseException as error:
                failures.append(error)
                return ffi.NULL

        try:
            callback = ffi.callback("rsp_py_tile_predicate *", evaluate)
            filtered = RowMask(
                lib.rsp_py_mask_filter, self.pointer, beside.pointer if beside else ffi.NULL, callback
            )
        except ValueError:
            if failures:
                raise failures.pop() from None
            raise
        filtered.has_offsets, filtered.positions = self.has_offsets, self.positions
        return filtered

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "masks and plans cannot be pickled; send the lengths, and make them where they are used"
        )


class Slice(NamedTuple):
    """Queries [q0, q1) by keys [k0, k1), cut to lo <= k - q <= hi. ALiBi's distance is k - q + offset."""

    q0: int
    q1: int
    k0: int
    k1: int
    lo: int | None = None
    hi: int | None = None
    offset: int = 0


class Mask:
    """Packed documents of these lengths, which do not see each other. A mask never changes.

    The settings can be combined. All of them count positions within a document.

    Args:
        causal: True unless given. It must be given beside a window that looks ahead.
        sliding_window: counts the token itself, as in transformers. A query sees no key more than N - 1
            positions before it, nor, without `causal`, more than N - 1 after it.
        window_size: keys with `-left <= k - q <= right`, as in FlashAttention. -1 is unbounded.
        sink_tokens: so many leading tokens of a document are exempt from the window's left edge.
        block: a query also sees the later tokens of its own block of this size.
        prefixes: for each document, how many leading tokens all see each other.
        parents: for each document, the earlier one that it continues (a shared prompt), or -1.
        chunk: a query sees no key outside its own chunk of this size, as in Llama 4.
        spans: (start, end) in the whole sequence of tokens that all see each other, such as an image's.
    """

    _rows: tuple[RowMask, ...]
    _by_row: bool  # if False, its one RowMask serves any number of batch rows

    @never_compiled
    def __init__(
        self,
        lengths: Integers | int,
        causal: bool | None = None,
        sliding_window: int | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        sink_tokens: int = 0,
        block: int = 0,
        prefixes: Integers | None = None,
        parents: Integers | None = None,
        chunk: int = 0,
        spans: Iterable[Integers] = (),
    ) -> None:
        documents = integers("lengths", [lengths] if isinstance(lengths, int) else lengths)
        bounds = [integers(f"spans[{i}]", span) for i, span in enumerate(spans)]
        if any(len(span) != 2 for span in bounds):
            raise ValueError("each of spans is (start, end)")
        if causal is None:
            causal, (_, ahead) = True, _window(True, sliding_window, window_size)
            if ahead > 0 and not block and prefixes is None and not bounds:
                raise ValueError(
                    f"window_size sees {ahead} keys ahead, but a mask is causal by default; "
                    "pass causal=False to see them, or causal=True not to"
                )
        if causal not in (True, False):
            raise TypeError(f"causal must be True or False, not {causal!r}")
        left, right = _window(causal, sliding_window, window_size)
        options = new_options(
            "rsp_mask_options",
            causal=bool(causal),
            window_left=left,
            window_right=right,
            sink_tokens=integer("sink_tokens", sink_tokens),
            block=integer("block", block),
            chunk=integer("chunk", chunk),
            spans=(flat_bounds := ffi.new("int64_t[]", [*itertools.chain(*bounds)])),
            span_count=len(flat_bounds) // 2,
        )
        arrays = _per_document("prefixes", prefixes, documents), _per_document("parents", parents, documents)
        options.prefixes, options.parents = arrays
        row = RowMask(lib.rsp_mask_from_documents, documents, len(documents), options)
        self._rows, self._by_row = (row,), False

    @staticmethod
    def from_cu_seqlens(cu_seqlens: Integers, **settings: Any) -> "Mask":
        """From the documents' bounds, which start with 0. `settings` are those of `Mask`."""
        bounds = integers("cu_seqlens", cu_seqlens)
        if bounds[:1] != [0] or bounds != sorted(bounds):
            raise ValueError("cu_seqlens must start with 0 and never fall")
        return Mask([end - start for start, end in itertools.pairwise(bounds)], **settings)

    @staticmethod
    def from_position_ids(position_ids: Integers, **settings: Any) -> "Mask":
        """From [tokens] or [batch, tokens]. A document starts where a position is not the last plus one."""
        if isinstance(position_ids, Tensor) and position_ids.dim() == 2:
            rows = [Mask.from_position_ids(row, **settings) for row in position_ids]
            return rows[0] if len(rows) == 1 else Mask.stack(rows)
        positions = torch.tensor(integers("position_ids", position_ids), dtype=torch.int64, device="cpu")
        starts = (positions.diff() != 1).nonzero().flatten() + 1
        mask = Mask.from_cu_seqlens([0, *starts.tolist(), len(positions)], **settings)
        if settings.get("parents") is None:
            mask._rows[0].positions = positions
        return mask

    @staticmethod
    def from_slices(tokens: int, slices: Iterable[Slice | tuple[int | None, ...]]) -> "Mask":
        """One document, in which queries see what the slices hold. Slices that share a pair are refused."""
        made = []
        for i, given in enumerate(slices):
            q0, q1, k0, k1, lo, hi, offset = Slice(*given)  # type: ignore[arg-type]
            sides = -_UNCUT if lo is None else lo, _UNCUT if hi is None else hi
            made.append(Slice(*integers(f"slices[{i}]", (q0, q1, k0, k1, *sides, offset))))
        array = ffi.new("rsp_slice[]", [each._asdict() for each in made])
        row = RowMask(lib.rsp_mask_from_slices, integer("tokens", tokens), array, len(made))
        row.has_offsets = any(each.offset for each in made)
        return Mask._of([row], by_row=False)

    @staticmethod
    def from_mask_mod(
        mask_mod: MaskMod, tokens: int, *, batch: int = 1, device: torch.device | str = "cpu"
    ) -> "Mask":
        """From FlexAttention's `mask_mod(b, h, q, k)`, which is evaluated on every pair. See `filter`."""
        return Mask(integer("tokens", tokens), causal=False).filter(mask_mod, batch=batch, device=device)

    @staticmethod
    def from_block_mask(block_mask: BlockMask) -> "Mask":
        """From a BlockMask of the whole sequence. Its mask_mod is evaluated on partial blocks only."""
        if not isinstance(block_mask, BlockMask):
            raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
        blocks, rows = Blocks(block_mask), []
        for row in range(len(blocks.full)):
            full, partial = (
                Mask.from_slices(blocks.tokens, blocks.rectangles(listed[row]))._rows[0]
                for listed in (blocks.full, blocks.partial)
            )
            rows.append(partial.filter(PartialBlocks(blocks, row), beside=full))
        return Mask._of(rows, blocks.by_row)

    @staticmethod
    def stack(masks: Sequence["Mask"]) -> "Mask":
        """A mask for each row of a batch. They have the same number of tokens."""
        if not masks or not all(isinstance(mask, Mask) for mask in masks):
            raise TypeError("stack takes one Mask or more")
        if len({mask.tokens for mask in masks}) > 1:
            raise ValueError(f"the rows differ in length: {[mask.tokens for mask in masks]}")
        return Mask._of([row for mask in masks for row in mask._rows], by_row=True)

    def filter(self, mask_mod: MaskMod, *, batch: int = 1, device: torch.device | str = "cpu") -> "Mask":
        """The pairs of this mask that `mask_mod(b, h, q, k)` keeps. It is evaluated now, and never again.

        Args:
            batch: the number of rows, if the function reads `b`.
            device: the device of the tensors that the function reads.
        """
        if integer("batch", batch) < 1 or (self._by_row and batch not in (1, len(self._rows))):
            raise ValueError(f"batch is {batch}, and the mask has {len(self._rows)} rows")
        if batch > _MOST_ROWS:
            raise ValueError(
                f"a batch of {batch} rows is over the limit of {_MOST_ROWS}; pack them as documents"
            )
        by_row = (self.tokens > 0 and reads_row(mask_mod, device)) or self._by_row
        rows = self._rows * (batch if by_row and not self._by_row else 1)
        return Mask._of(
            [row.filter(tile_predicate(mask_mod, b, device)) for b, row in enumerate(rows)], by_row
        )

    @property
    def tokens(self) -> int:
        return self._rows[0].tokens

    @property
    def pairs(self) -> int:
        """How many pairs of a query and a key it lets through, in all of its rows."""
        return sum(row.pairs for row in self._rows)

    def __repr__(self) -> str:
        return f"Mask({self.tokens} tokens, {self.pairs} pairs)"

    def __deepcopy__(self, memo: object) -> "Mask":
        return self

    @staticmethod
    def _of(rows: Sequence[RowMask], by_row: bool) -> "Mask":
        mask = object.__new__(Mask)
        mask._rows, mask._by_row = tuple(rows), by_row
        return mask


def _window(causal: bool, sliding_window: int | None, window_size: tuple[int, int] | None) -> list[int]:
    if sliding_window is not None:
        if window_size is not None:
            raise ValueError("give sliding_window or window_size, not both")
        if integer("sliding_window", sliding_window) < 1:
            raise ValueError(f"sliding_window counts the token itself, so it cannot be {sliding_window}")
        return [sliding_window - 1, -1 if causal else sliding_window - 1]
    sides = integers("window_size", (-1, -1) if window_size is None else window_size)
    if len(sides) != 2:
        raise ValueError(f"window_size is (left, right), not {window_size}")
    return sides


def _per_document(name: str, given: Integers | None, lengths: list[int]) -> CData:
    if given is None:
        return ffi.NULL
    values = integers(name, given)
    if len(values) != len(lengths):
        raise ValueError(f"{name} has {len(values)} entries for {len(lengths)} documents")
    return ffi.new("int64_t[]", values)
