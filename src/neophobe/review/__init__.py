"""`review`: a local page on which an operator labels events and teaches the model."""
