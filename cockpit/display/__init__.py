"""From prepared screens to figures, files, a live window and notebook output.

Importing this package does not load matplotlib, which takes a second that training can keep.
"""
