"""Import paths that a release had, and whose code now lives elsewhere.

This folder is on the path of `sharded_tbe`, so `module.py` here is `sharded_tbe.module`. Users'
programs import these paths, and modules that were saved whole with `torch.save` name them.
"""
