"""What a decision log says: hits, misses, savings and fleet size."""
