"""Three published planning models as pure formulas: savings, affinity and the KV budget."""
