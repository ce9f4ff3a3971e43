"""Storage that replicas share. Every change is one statement, and safe to repeat."""
