"""Figures, HTML pages and progress bars."""
