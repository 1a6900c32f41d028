"""The record: its schema, and its forms as Arrow, objects and text."""
