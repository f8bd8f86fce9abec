"""Engines build and step a job's tables; everything else about a job is the same on all."""
