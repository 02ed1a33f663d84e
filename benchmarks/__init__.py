"""Speed measurements. They are never run as tests."""
