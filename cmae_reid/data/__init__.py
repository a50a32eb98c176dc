"""Images and the data sets that they come in."""
