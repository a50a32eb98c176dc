"""`CMAE`, which fits coupled encoders on arrays, and its solvers."""
