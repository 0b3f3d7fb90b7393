"""Linear operators, and the linear solves, eigenvalues and Newton iteration that take them."""
