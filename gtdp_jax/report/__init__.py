"""Results, to plain words and to one self-contained HTML page."""
