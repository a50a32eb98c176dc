"""Storage and nearest-neighbour search for a gallery, in a SQLite file or in Milvus."""
