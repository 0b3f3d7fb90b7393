"""Learning from trajectories: a loss on the outputs at given times, under an input that changes with time.

A `problem` holds a system's `model` and the loss on a batch of `trials`. Its states come from `fixed_steps`
or from `adaptive_steps`, and its gradient from BPTT through the former or the `adjoint` along the latter.
"""
