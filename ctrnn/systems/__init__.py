"""The `DynamicalSystem` interface, and the systems that implement it."""
