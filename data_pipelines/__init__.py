"""Data sets and target views as NumPy arrays: uint8, `[n, height, width, channels]`."""
