"""The `backpack` engine. `extend()` cannot be undone, so it only ever sees twins of the layers."""
