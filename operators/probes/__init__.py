"""What a reward model does to a policy: Best-of-N and PPO."""
