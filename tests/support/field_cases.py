"""Fields beside eight ids, and what they mean to the program and to cp.shard alike."""

IDS = [11, 12, 13, 14, 15, 16, 17, 18]
LAST_TWO, MASKED = [0] * 6 + [1] * 2, [-100] * 6 + [17, 18]

# Each gives the documents' lengths, and the ids that are targets.
HONOURED = {
    **{
        name: ({name: LAST_TWO}, [8], [17, 18])
        for name in ("completion_mask", "assistant_masks", "loss_mask", "Loss_Mask", "token_weights")
    },
    "truth values": ({"loss_mask": [bool(kept) for kept in LAST_TWO]}, [8], [17, 18]),
    "shift_labels": ({"shift_labels": [*MASKED[1:], -100]}, [8], [17, 18]),
    "two masks and labels": (
        {"labels": [*IDS[:7], -100], "completion_mask": [0] * 4 + [1] * 4, "tool_mask": [1] * 5 + [0, 1, 1]},
        [8],
        [15, 17],
    ),
    **{
        name: ({name: value}, [3, 5], [12, 13, 15, 16, 17, 18])
        for name, value in {
            "seq_lengths": [3, 5],
            "cu_seqlens": [0, 3, 8],
            "position_ids": [0, 1, 2, 0, 1, 2, 3, 4],
            "attention_mask": [1, 1, 1, 2, 2, 2, 2, 2],
            "segment_ids": [7, 7, 7, 4, 4, 4, 4, 4],
        }.items()
    },
    "packed with a mask": (
        {"seq_lengths": [3, 0, 5], "attention_mask": [1] * 8, "loss_mask": [0, 0, 1, 1, 0, 0, 1, 1]},
        [3, 5],
        [13, 17, 18],
    ),
    "metadata": (
        {"id": 0, "source": "web", "tags": ["a", "b"], "label": 0, "score": 0.5, "meta": {"votes": [3, 9]}}
        | {"special_tokens_mask": LAST_TWO, "input_length": 8, "weight": 1, "molecular_weight": 180.2},
        [8],
        IDS[1:],
    ),
}

# Each with the field that the error names.
REFUSED = [
    ({"next_years_name": LAST_TWO}, "next_years_name"),
    ({"keep": [0.5] * 7}, "keep"),
    ({"parts": [3, 5]}, "parts"),
    ({"cuts": [0, 3, 8]}, "cuts"),
    ({"meta": {"keep": LAST_TWO}}, "meta.keep"),
    ({"turns": [{"mask": LAST_TWO}]}, "turns.mask"),
    ({"meta": {"weight": 0}}, "meta.weight"),
    ({"target": MASKED}, "target"),
    ({"keep": str(LAST_TWO)}, "keep"),
    ({"mask": "00000011"}, "mask"),
    ({"ends": [3, 8]}, "ends"),
    ({"train_on": "last"}, "train_on"),
    ({"answer_spans": [[6, 8]]}, "answer_spans"),
    ({"use_for_training": False}, "use_for_training"),
    ({"weight": 0.5}, "weight"),
    ({"loss_mask": [0.5] * 8}, "loss_mask"),
    ({"loss_mask": [1, 0, 1]}, "loss_mask"),
    ({"loss_mask": LAST_TWO, "shift_labels": IDS}, "shift_labels"),
    ({"seq_lengths": [3, 4]}, "seq_lengths"),
    ({"seq_lengths": [3, 5], "cu_seqlens": [0, 4, 8]}, "different documents"),
    ({"token_type_ids": LAST_TWO}, "token_type_ids"),
    ({"prompt_len": 6}, "prompt_len"),
    ({"rejected_input_ids": [1, 2]}, "rejected_input_ids"),
    ({"pixel_values": [[0.5]]}, "pixel_values"),
]
