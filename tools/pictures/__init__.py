"""The pictures of the docs, from real runs: `make pictures`."""
