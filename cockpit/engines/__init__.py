"""Answer what quantities need: per-sample statistics and curvature."""
