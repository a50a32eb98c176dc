"""`Gallery`, and what is done with one: indexing, searching and maintenance."""
