"""One document type, and one writer for each output format."""
