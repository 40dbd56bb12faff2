"""Checks that each pod gives what cache routing needs."""
