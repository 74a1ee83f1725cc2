"""How each family of vision-language models lays out its images, and calls its vision encoder."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ringspan._batches.packed import PackedBatch, per_token


class Image(NamedTuple):
    """What the encoder can work on alone: an image, or a video's frame."""

    pixels: Tensor
    grid: tuple[int, ...]
    places: Tensor  # of its tokens in the packed sequence


class Vision(ABC):
    """The images of one batch. `given` has those of the batch's fields that `FIELDS` names."""

    FIELDS: ClassVar[tuple[str, ...]]

    def __init__(self, config: Any, packed: PackedBatch, given: Mapping[str, Any]) -> None:
        self.config, self.packed, self.given = config, packed, given

    @abstractmethod
    def images(self) -> list[Image]: ...

    @staticmethod
    @abstractmethod
    def blank(config: Any) -> Image:
        """For a rank that has no image to encode."""

    @staticmethod
    @abstractmethod
    def encode(body: Any, pixels: Tensor, grids: Tensor) -> Tensor:
        """Returns the embeddings of the images' tokens, as [tokens, width]."""

    def spans(self) -> list[tuple[int, int]]:
        """The tokens that see each other."""
        return []

    def axes(self, body: Any, images: Sequence[Image]) -> Tensor | None:
        """The positions as [axes, tokens], if they have several."""
        if self.packed.axes is not None:
            raise ValueError(f"{self.config.model_type} takes no position_ids with three dimensions")
        return None

    def _places(self, name: str, token: int, sizes: list[int]) -> Sequence[Tensor]:
        if self.packed.tokens.is_floating_point():
            raise ValueError(f"{name} needs input_ids, which say where the images are")
        places = (self.packed.tokens.cpu() == token).nonzero().flatten()
        if len(places) != sum(sizes):
            raise ValueError(
                f"{name} makes {sum(sizes)} tokens, but input_ids have {len(places)} with the id {token}; "
                "was a row cut short?"
            )
        return places.split_with_sizes(sizes)


class QwenVision(Vision):
    """The encoder's attention stays within a frame, so a video's frames can go to different ranks."""

    FIELDS = "pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "mm_token_type_ids"

    def images(self) -> list[Image]:
        return [
            *self._frames("pixel_values", "image_grid_thw", self.config.image_token_id),
            *self._frames("pixel_values_videos", "video_grid_thw", self.config.video_token_id),
        ]

    def _frames(self, name: str, grid_name: str, token: int) -> list[Image]:
        if (name in self.given) != (grid_name in self.given):
            raise ValueError(f"{name} and {grid_name} come together, but the batch has only one")
        if name not in self.given:
            return []
        merge, width = self.config.vision_config.spatial_merge_size, self.blank(self.config).pixels.size(1)
        pixels, grids = (
            torch.as_tensor(self.given[name]),
            torch.as_tensor(self.given[grid_name], device="cpu"),
        )
        if (
            grids.shape[-1:] != (3,)
            or grids.is_floating_point()
            or (grids < 1).any()
            or (grids[..., 1:] % merge).any()
        ):
            raise ValueError(f"{grid_name} must have the frames, and a height and width that {merge} divides")
        patches = int(grids.prod(-1).sum())
        if pixels.shape[-1:] != (width,) or pixels.numel() != width * patches:
            raise ValueError(f"{name} is {tuple(pixels.shape)}, but {grid_name} describes {(patches, width)}")
        frames = [(1, h, w) for t, h, w in grids.view(-1, 3).tolist() for _ in range(t)]
        sizes = [h * w for _, h, w in frames]
        places = self._places(name, token, [size // merge**2 for size in sizes])
        return list(map(Image, pixels.reshape(-1, width).split_with_sizes(sizes), frames, places))

    @staticmethod
    def blank(config: Any) -> Image:
        own = config.vision_config
        merge, width = own.spatial_merge_size, own.in_channels * own.temporal_patch_size * own.patch_size**2
        return Image(
            torch.zeros(merge**2, width, device="cpu"), (1, merge, merge), torch.empty(0, device="cpu")
        )

    @staticmethod
    def encode(body: Any, pixels: Tensor, grids: Tensor) -> Tensor:
        return torch.cat(body.get_image_features(pixels, grids, return_dict=True).pooler_output)

    def axes(self, body: Any, images: Sequence[Image]) -> Tensor | None:
        """The model works them out, one document at a time. It takes a video's frame for an image too."""
        packed = self.packed
        if packed.axes is not None or not images:
            return packed.axes
        bounds, axes = [0, *itertools.accumulate(packed.lengths)], packed.positions.repeat(3, 1)
        types, ids = torch.zeros_like(packed.positions), packed.tokens.cpu()
        grids: dict[int, list[tuple[int, ...]]] = {}  # by document
        for image in sorted(images, key=lambda image: int(image.places[0])):
            first, last = int(image.places[0]), int(image.places[-1])
            document = bisect.bisect(bounds, first) - 1
            follows_another = first > bounds[document] and bool(types[first - 1])
            if last - first >= len(image.places) or last >= bounds[document + 1] or follows_another:
                raise ValueError(
                    "an image's tokens must follow each other in one document, with text before the next"
                )
            types[first : last + 1] = 1
            grids.setdefault(document, []).append(image.grid)
        for document, own in grids.items():
            tokens = slice(*bounds[document : document + 2])
            grid = torch.tensor(own, device="cpu")
            axes[:, tokens] = body.get_rope_index(
                ids[None, tokens], types[None, tokens], image_grid_thw=grid
            )[0][:, 0]
        return axes


class GemmaVision(Vision):
    FIELDS = "pixel_values", "token_type_ids"

    def images(self) -> list[Image]:
        if "pixel_values" not in self.given:
            return []
        pixels, shape = torch.as_tensor(self.given["pixel_values"]), self.blank(self.config).pixels.shape[1:]
        if pixels.shape[-3:] != shape:
            raise ValueError(f"pixel_values is {tuple(pixels.shape)}, but an image is {tuple(shape)}")
        each = pixels.reshape(-1, 1, *shape).unbind()
        places = self._places(
            "pixel_values", self.config.image_token_id, [self.config.mm_tokens_per_image] * len(each)
        )
        return [Image(image, (), own) for image, own in zip(each, places, strict=True)]

    @staticmethod
    def blank(config: Any) -> Image:
        own = config.vision_config
        pixels = torch.zeros(1, own.num_channels, own.image_size, own.image_size, device="cpu")
        return Image(pixels, (), torch.empty(0, device="cpu"))

    @staticmethod
    def encode(body: Any, pixels: Tensor, grids: Tensor) -> Tensor:
        features: Tensor = body.get_image_features(pixels, return_dict=True).pooler_output
        return features.flatten(0, 1)

    def spans(self) -> list[tuple[int, int]]:
        if "token_type_ids" not in self.given:
            return []
        is_image = per_token(self.packed, "token_type_ids", self.given["token_type_ids"]) == 1
        goes_on = is_image & is_image.roll(1)
        goes_on[[0, *itertools.accumulate(self.packed.lengths)][:-1]] = False
        starts, lasts = ((is_image & ~x).nonzero().flatten() for x in (goes_on, goes_on.roll(-1)))
        return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))
