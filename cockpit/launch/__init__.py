"""`cockpit watch`: start a program so that each of its Python processes is watched.

The command turns into the program, whose arguments, streams, signals and exit status are thus its
own. A `sitecustomize` module on `PYTHONPATH` then loads Cockpit, also in the ranks that a launcher
starts.
"""
