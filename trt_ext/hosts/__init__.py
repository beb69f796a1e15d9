"""Finds the networks of each program that we speed up, and translates their calls."""
