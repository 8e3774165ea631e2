"""What a step trains on: token corpora, the order of samples, and micro-batches."""
