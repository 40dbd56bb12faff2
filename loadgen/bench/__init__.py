"""Benchmarks. Each compares figures from one run, since machines differ."""
