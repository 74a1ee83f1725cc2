"""The smallest model that tokenizes: a token for each byte, whose id is the byte."""

import json
from pathlib import Path

VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
VOCABULARY = {chr(byte): byte for byte in VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(HIDDEN)}

TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    "model": {"type": "BPE", "vocab": VOCABULARY, "merges": []},
}
FILES = {"config.json": b'{"vocab_size": 256}', "tokenizer.json": json.dumps(TOKENIZER).encode()}


def write_model(folder: Path) -> Path:
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def encoded(*texts: str) -> list[dict[str, list[int]]]:
    """What `ringspan tokenize` prints for these documents."""
    return [{"input_ids": list(text.encode())} for text in texts]
