"""Rewards that are a weighted sum of shared bases, with weights for each user (PReF, LoRe)."""
