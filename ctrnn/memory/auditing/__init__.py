"""The audit of a memory: `measurements` runs `trials` and `baselines`, and returns a `report`."""
