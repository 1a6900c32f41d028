"""Validating raw columns, and converting them to what the model was fitted on."""
