"""Finds the pool's members through the Kubernetes API."""
