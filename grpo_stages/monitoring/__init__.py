"""What watches a run while it trains: the reward-hacking check and the trackers."""
