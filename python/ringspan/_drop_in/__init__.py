"""Our attention behind PyTorch's own interfaces: its two attention functions, and `parallelize_module`."""
