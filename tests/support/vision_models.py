"""Tiny vision-language models, batches as their processors give them, and their unsplit loss."""

import copy

import models
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

IMAGE, VIDEO = 95, 96
QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
GEMMA_EYE = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_config": QWEN_EYE | {"out_hidden_size": 32, "num_position_embeddings": 16},
}
SETTINGS = {
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "gemma3": {
        "image_token_index": 200,
        "mm_tokens_per_image": 4,
        "vision_config": GEMMA_EYE | {"image_size": 8, "patch_size": 2, "vision_use_head": False},
    },
}
FAMILIES = list(SETTINGS)


def make(family):
    text = models.TINY | models.SETTINGS[f"{family}_text"]
    config = AutoConfig.for_model(family, text_config=text, **copy.deepcopy(SETTINGS[family]))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return models.with_random_weights(AutoModelForImageTextToText.from_config(config, **options))


def document(family, *parts):
    """As a processor gives it. A part is a number of text tokens, or a grid of frames, height and width."""
    generator, is_qwen = torch.Generator().manual_seed(len(parts) + parts[0]), family != "gemma3"
    ids, media = [], {}
    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(90, (part,), generator=generator).tolist()
        elif is_qwen:
            frames, height, width = part
            names = (
                ("pixel_values", "image_grid_thw")
                if frames == 1
                else ("pixel_values_videos", "video_grid_thw")
            )
            ids += ([IMAGE if frames == 1 else VIDEO] * (height * width // 4) + [7]) * frames
            media.setdefault(names[0], []).append(
                torch.randn(frames * height * width, 24, generator=generator)
            )
            media.setdefault(names[1], []).append(torch.tensor([part]))
        else:
            ids += [200] * 4 + [7]
            media.setdefault("pixel_values", []).append(torch.randn(1, 3, 8, 8, generator=generator))
    ids = torch.tensor([ids])
    types = (
        {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}
        if is_qwen
        else {"token_type_ids": (ids == 200).long()}
    )
    return {"input_ids": ids, "labels": ids.where(ids < 90, -100), **types} | {
        name: torch.cat(x) for name, x in media.items()
    }


def documents(family):
    parts = [(3, (1, 6, 8), 9, (3, 2, 4), 4, (1, 2, 2), 2), (12,), (1, (2, 4, 4), 6, (1, 4, 10))]
    return [document(family, *each) for each in parts]


def joined(docs, is_packed=True):
    batch = {}
    for name in dict.fromkeys(name for doc in docs for name in doc):
        values = [doc[name] for doc in docs if name in doc]
        if "pixel" in name or "grid" in name:
            batch[name] = torch.cat(values)
        elif is_packed:
            batch[name] = torch.cat(values, 1)
        else:
            batch[name] = torch.nn.utils.rnn.pad_sequence(
                [x[0] for x in values], True, -100 * (name == "labels")
            )
    lengths = torch.tensor([doc["input_ids"].size(1) for doc in docs])
    if is_packed:
        return batch | {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    return batch | {"attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long()}


def solve(model, docs):
    inputs = (
        {name: x.double() if x.is_floating_point() else x for name, x in doc.items() if name != "labels"}
        for doc in docs
    )
    logits = torch.cat([model(**each, use_cache=False).logits[0, :-1] for each in inputs])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([doc["labels"][0, 1:] for doc in docs]))
    loss.backward()
    return loss.item()
