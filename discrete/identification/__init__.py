"""System identification from measured data. Running a fitted model imports no training code."""
