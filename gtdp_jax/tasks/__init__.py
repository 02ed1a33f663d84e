"""One module per --task, and what they share. Only this layer knows names and progress bars."""
