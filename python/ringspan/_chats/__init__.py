"""The parts of `python -m ringspan.prepare`. A chat passes through them in this order: `folders`, `records`
(with `json_records`), `marks`, `messages`, `template`, `omissions`, `spans`, `labels`."""
