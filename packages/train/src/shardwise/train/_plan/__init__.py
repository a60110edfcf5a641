"""`shardwise plan`: what each layout would cost, worked out with no cluster."""
