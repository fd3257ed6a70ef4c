"""Find the distinct tokens of a batch, lay them out in one row, and attend among them there."""
