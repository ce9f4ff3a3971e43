"""Who is calling, what they may do, and the tokens with which this agent calls others."""
