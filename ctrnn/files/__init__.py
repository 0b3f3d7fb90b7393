"""Reading and writing tables and saved networks."""
