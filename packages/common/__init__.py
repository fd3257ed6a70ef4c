"""Hold what several packages need. Each links to this folder as `_common`, and its wheel has a copy."""
