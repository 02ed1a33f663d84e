"""Clean-label poisoning by gradient matching."""
