"""Callbacks for training frameworks, each a `CockpitCallback` in the module of its name.

Importing this package imports none of the frameworks.
"""
