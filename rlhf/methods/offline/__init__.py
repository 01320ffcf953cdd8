"""SFT, reward models and DPO."""
