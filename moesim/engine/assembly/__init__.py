"""Puts a fleet's servers together, each part from those before it, so that each is whole when it is made."""
