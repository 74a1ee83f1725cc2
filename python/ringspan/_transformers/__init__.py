"""`ringspan.parallelize`, which splits an unedited transformers model.

Only `hooks` and `attention` import transformers, and `parallelize` imports them when it is first called.
"""
