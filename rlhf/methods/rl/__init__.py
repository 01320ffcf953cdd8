"""Online RL: from prompts to scored episodes, and from those to an update."""
