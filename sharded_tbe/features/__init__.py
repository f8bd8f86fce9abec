"""Raw values to a model's inputs: a `Recipe`, and `convert`, which follows it.

Nothing here imports torch, or knows of files.
"""
