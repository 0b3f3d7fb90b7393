"""The compiled loops around a method: `stepping` is their body, and `batched` and `fused` repeat it."""
