"""Watch the structure of a training step, and write down what diagnosis reads."""
