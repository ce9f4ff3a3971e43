"""What the user watches: the text that the graph says to them, and nothing of how it got there."""
