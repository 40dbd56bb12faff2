"""Benchmarks, a folder each. Each compares figures from one run, since machines differ.

A folder's cli.py is its command, which the cli.py here lists. All start their processes with
`loadgen.stack`. This file imports none of them, so that a measured child loads only its own.
"""
