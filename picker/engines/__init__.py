"""What the pods are and what they say: membership, metrics and KV events."""
