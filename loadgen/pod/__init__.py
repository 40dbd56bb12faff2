"""A simulated vLLM server: the pod model behind real HTTP routes and real ZeroMQ events."""
