"""Episodes: dialogues between the policy and a prompt, an environment or an outside agent."""
