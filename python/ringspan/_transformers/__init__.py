"""`ringspan.parallelize`, which splits an unedited transformers model.

`parallelize` imports the modules that need transformers when it is first called.
"""
