"""The matcher: it finds normalisations and changes nothing. Start reading at `rules.py`."""
