"""`rlhf verify`: checks a recipe's rewards against its data before any training, and tries exploits on them."""
