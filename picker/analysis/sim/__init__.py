"""A model of vLLM pods and their traffic. Every figure it gives is simulated."""
