"""One-step methods. `base` defines their interface, and `equation` the equation that they integrate."""
