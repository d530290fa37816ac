"""The best deployment among a scenario's policies and swept keys."""
