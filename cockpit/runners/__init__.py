"""Run optimizers on standard problems. See docs/runner.md. Importing this loads no torch."""
