"""The parts of `ringspan.parallelize`. Only `hooks` and what it imports need transformers."""
