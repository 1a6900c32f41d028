"""The model as it is deployed, its file, and its importers.

raw columns -> derived columns -> encoders -> trees -> links and a weighted mean -> the score
"""
