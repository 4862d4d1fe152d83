"""The cockpit in a browser: a live dashboard, and a report in one file. See docs/dashboard.md."""

from cockpit.dashboard.entry import serve, write_report

__all__ = ["serve", "write_report"]
