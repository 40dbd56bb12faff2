"""The `picker-loadgen` command: simulated pods, a load client, the demo and benchmarks.

Imports run one way: `bench`, `peers`, `stack` and `client`, `pod`. Each is used through its own
`__init__.py`. Any of them may use options.py and vocabulary.py.
"""
