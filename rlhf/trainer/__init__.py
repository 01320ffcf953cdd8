"""The models, and how DeepSpeed trains them. DeepSpeed is imported only here."""
