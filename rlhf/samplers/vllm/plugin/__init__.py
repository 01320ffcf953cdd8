"""Goes on vLLM's PYTHONPATH. The trainer imports nothing from here."""
