"""What a turn's graph did, as it is kept for the operator."""
