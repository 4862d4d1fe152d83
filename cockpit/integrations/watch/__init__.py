"""Find what a program trains, and put `with cockpit(step):` around its backward passes for it.

See docs/watch.md. Importing this package imports no torch.
"""
