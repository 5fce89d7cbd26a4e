"""A job of many ranks, simulated from the journals of two real ones."""
