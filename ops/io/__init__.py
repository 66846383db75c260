"""Size-limited file reads and atomic writes."""
