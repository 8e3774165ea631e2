"""Finding steps and drifts in a series of nightly values."""
