"""The three architectures of a memory, and how their weights are computed.

`construction` chooses among `winner_take_all`, `tanh_model` and `hopfield_rules`. `training` optimises the
first two. Training and the tuning of the Hopfield rules use `approximate_relaxation`.
"""
