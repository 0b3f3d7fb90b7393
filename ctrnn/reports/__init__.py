"""Self-contained HTML and JSON reports on a network."""
