"""Folders of data, and what the program and prepare train on."""

# The files, and those that are read or else what the refusal says.
FOLDERS = [
    (["train.jsonl", "README.md", "test.csv", "LICENSE", "dataset_infos.json"], ["train.jsonl"]),
    (["b.jsonl", "a/z.jsonl", "a/readme.md", "__MACOSX/b.jsonl", ".x.jsonl"], ["a/z.jsonl", "b.jsonl"]),
    (
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/val-0.jsonl", "load.py"],
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
    ),
    (["Train/a.jsonl", "Test/a.jsonl", "Train/b_eval.jsonl"], ["Train/a.jsonl"]),
    (
        ["latest.jsonl", "restrain.jsonl", "the train.jsonl"],
        ["latest.jsonl", "restrain.jsonl", "the train.jsonl"],
    ),
    (["data.jsonl", "train.sh", "eval.py", "README_zh.md", "data.jsonl.bak", "run.log"], ["data.jsonl"]),
    (["test.jsonl"], "has no train split"),
    (["all.jsonl", "test.jsonl"], "has no train split"),
    (["extra.jsonl", "test.jsonl", "train.jsonl"], "extra.jsonl of none"),
]

CARD = """---
configs:
- data_files:
  - split: train
    path: a.jsonl
  - path: b.jsonl
    split: "test"
---
"""


def write_folder(folder, names, content):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content(name))
    return folder
