"""The readers of data files, one for each format."""
