"""`Matcher`, the image model, and the procedure that fits it."""
