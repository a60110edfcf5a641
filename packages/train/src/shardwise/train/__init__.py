"""The training loop and the shardwise command."""
