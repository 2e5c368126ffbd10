"""The commands that __main__.py lists, and what they share."""
