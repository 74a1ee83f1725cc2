"""Masks, layouts and plans. The C library makes them, and these modules check arguments and read the
results."""
